"""Planning: from a network to the best plan for a collective. Pure, and the same every time."""

from allsum.planning.classical.ring import best_ring
from allsum.planning.planner import ALGORITHMS, plan, ring_rate
from allsum.planning.send import plan_send

__all__ = ["ALGORITHMS", "best_ring", "plan", "plan_send", "ring_rate"]
