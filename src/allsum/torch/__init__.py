"""allsum for PyTorch. Nothing else in the package imports torch."""
