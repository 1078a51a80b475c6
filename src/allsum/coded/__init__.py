"""Coded all-gather and all-to-all, for rings on which one broadcast reaches several neighbours."""

from allsum.coded.model import Piece, Schedule
from allsum.coded.proof import ScheduleError, check
from allsum.coded.ring import Ring, Traffic
from allsum.coded.schedules import lower_bound, schedule

__all__ = [
    "Piece",
    "Ring",
    "Schedule",
    "ScheduleError",
    "Traffic",
    "check",
    "lower_bound",
    "schedule",
]
