import pytest
from torch_backend.nursery import Nursery


@pytest.fixture(scope="session")
def ranks():
    """`ranks(function, size, *arguments)` runs a job. See `Nursery.run`."""
    nursery = Nursery()
    yield nursery.run
    nursery.close()
