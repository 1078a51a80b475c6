import os
import tempfile

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache():
    """Keep measured networks out of the home folder of whoever runs the tests."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        if "ALLSUM_CACHE" in os.environ:
            patch.delenv("ALLSUM_CACHE")
        yield
