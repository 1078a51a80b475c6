import tempfile

import pytest
from lab.support import why_no_namespaces
from runtime.bootstrap.hosts import two_hosts


@pytest.fixture(scope="module")
def hosts():
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture
def company(hosts):
    """job.py's argument that makes two jobs start at the same time."""
    return f"{tempfile.mkdtemp(dir=hosts.directory)}:2"
