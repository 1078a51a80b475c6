"""Solves large linear systems row by row, on threads and across ranks.

The names here are public. The modules below them may change in any release.
"""

from allsum.linalg.result import Result
from allsum.linalg.solver import kaczmarz, simulate_delays

__all__ = ["Result", "kaczmarz", "simulate_delays"]
