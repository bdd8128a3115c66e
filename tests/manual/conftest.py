from contextlib import closing

import pytest
import torch
from manual.reader import Reader


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def follow():
    with closing(Reader()) as reader:
        yield reader.follow
