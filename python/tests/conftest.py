import pytest
from support import Gate

import ringleader


@pytest.fixture(scope="session")
def executor():
    with ringleader.Executor(2, preload=["numpy", "pandas", "pytest"]) as executor:
        yield executor


@pytest.fixture
def single():
    """An executor with one worker, for this test alone."""
    executor = ringleader.Executor(1)
    yield executor
    executor.kill_workers()
    executor.shutdown()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()
