"""Tree packing: column generation, local search, and the dual bound that proves a result."""
