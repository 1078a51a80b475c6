"""Questions about a network: which algorithm wins, what to upgrade, what a failure costs."""
