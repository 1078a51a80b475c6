"""The sections of RESULTS.md. `benchmarks/run.py` lists them."""
