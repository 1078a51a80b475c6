"""Going on after a fault or a change: `recover()` and `replan()`."""
