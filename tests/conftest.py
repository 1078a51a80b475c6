import importlib.util
import os
import tempfile

import pytest
from lab.support import why_no_namespaces
from torch_backend.nursery import Nursery


@pytest.fixture(autouse=True, scope="session")
def private_cache():
    """Keep measured networks out of the home folder of whoever runs the tests."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        if "ALLSUM_CACHE" in os.environ:
            patch.delenv("ALLSUM_CACHE")
        yield


@pytest.fixture
def namespaces():
    if reason := why_no_namespaces():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def nursery():
    if not importlib.util.find_spec("torch"):
        pytest.skip("no torch")
    nursery = Nursery()
    yield nursery
    nursery.close()
