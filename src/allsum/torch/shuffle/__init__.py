"""Shuffle-Exchange: an optimiser wrapper whose ranks average in small, changing groups."""

from allsum.torch.shuffle.optimizer import ShuffleExchange

__all__ = ["ShuffleExchange"]
