"""Start-up: how ranks find each other, and agree on the connections to make."""
