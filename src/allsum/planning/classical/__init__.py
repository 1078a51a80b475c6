"""The classical algorithms, each as a plan for any network and any number of ranks."""

from allsum.planning.classical.algorithms import BUILDERS, grid_for, names_for, two_way_packings

__all__ = ["BUILDERS", "grid_for", "names_for", "two_way_packings"]
