"""Finds the paths between a job's machines, and measures them.

`scout` and `pump` use the network, on the first rank of each machine. Rank 0 alone decides, in
modules that are pure: `segments`, `survey`, `campaign` and `chart`. `measure` joins the two.
"""
