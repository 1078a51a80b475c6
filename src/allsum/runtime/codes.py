"""The core's numbers for its collectives."""

from allsum._core import COLLECTIVES

ALL_REDUCE = COLLECTIVES.index("all_reduce")
ALL_GATHER = COLLECTIVES.index("all_gather")
REDUCE_SCATTER = COLLECTIVES.index("reduce_scatter")
BROADCAST = COLLECTIVES.index("broadcast")
REDUCE = COLLECTIVES.index("reduce")
GATHER = COLLECTIVES.index("gather")
SCATTER = COLLECTIVES.index("scatter")
ALL_TO_ALL = COLLECTIVES.index("all_to_all")
BARRIER = COLLECTIVES.index("barrier")
SEND = COLLECTIVES.index("send")
RECV = COLLECTIVES.index("recv")
