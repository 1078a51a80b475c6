"""Finds the paths between a job's machines, and measures them.

`path_probe` and `traffic` use the network, on the first rank of each machine. Rank 0 alone decides,
in pure modules: `segments`, `schedule`, `inference` and `to_network`. `measure` joins the two.
"""
