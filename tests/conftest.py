import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from hushfed.cli import run

pytest_plugins = ["repeatable", "skips"]

torch.set_num_threads(1)  # Tests run side by side, and spinning threads would starve each other.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

PUBLIC_DATA = Path(os.environ.get("HUSHFED_TEST_DATA", Path(__file__).parents[2] / "shared/data"))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, which spares each test the import of torch."""

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def public_data():
    def find(name):
        if not (PUBLIC_DATA / name).exists():
            pytest.skip(f"{name} is not here; set HUSHFED_TEST_DATA to a folder that has it")
        return PUBLIC_DATA / name

    return find
