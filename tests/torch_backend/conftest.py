import pytest


@pytest.fixture(scope="session")
def ranks(nursery):
    """`ranks(function, size, *arguments)` runs a job. See `Nursery.run`."""
    return nursery.run
