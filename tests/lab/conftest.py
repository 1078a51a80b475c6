import pytest
from lab.support import why_no_namespaces


@pytest.fixture
def namespaces():
    if reason := why_no_namespaces():
        pytest.skip(reason)
