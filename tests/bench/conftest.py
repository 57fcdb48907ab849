import pytest

from bench import timing


@pytest.fixture(autouse=True)
def forget_failures():
    yield
    timing.left_out.clear()
