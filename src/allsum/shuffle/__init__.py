"""Averaging in small groups that change at every step. It needs no torch."""

from allsum.shuffle.groups import Groups

__all__ = ["Groups"]
