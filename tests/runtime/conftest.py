import pytest
from runtime import ranks

PLACES = {"shared-memory": ranks.SHARED_MEMORY, "ring": ranks.RING, "machines": ranks.MACHINES}


@pytest.fixture(params=PLACES)
def place(request):
    """Four ranks: on one machine, on a ring where 0 and 2 share no link, and on two machines."""
    return PLACES[request.param]
