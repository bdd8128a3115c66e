"""A pytest plugin. What would be left to chance in this process is the same in every test run.

A run without a seed still gets a new key for each draw, and is no rehearsal. Only the source of
those keys is fixed, so a test of a noised result passes always or never.
"""

import itertools
import os
import zlib

import numpy as np
import pytest
import torch

from hushfed.randomness import Randomness

REAL_KEY, PROCESS = Randomness.key, os.getpid()
draws, phase = {}, ""


def repeatable_key(randomness, purpose, round_number=0):
    if randomness.seed is not None or os.getpid() != PROCESS:
        return REAL_KEY(randomness, purpose, round_number)
    # Counted for each purpose and round, so that the order of threads matters little.
    number = next(draws.setdefault((phase, purpose, round_number), itertools.count()))
    return REAL_KEY(Randomness(0), f"{phase}/{number}/{purpose}", round_number)


def begin(name):
    """A module, a fixture and a test each draw by their own name, whatever ran before them."""
    global phase
    phase = name
    torch.default_generator.manual_seed(zlib.crc32(name.encode()))
    np.random.seed(zlib.crc32(name.encode()))


@pytest.fixture
def system_keys(monkeypatch):
    """For a test of the operating system's keys themselves."""
    monkeypatch.setattr(Randomness, "key", REAL_KEY)


def pytest_configure():
    Randomness.key = repeatable_key


def pytest_collectstart():
    begin("import")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    draws.clear()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    begin(f"fixture {fixturedef.argname}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    begin("test")
