"""Chooses what a group runs for each call, and encodes it for the core."""
