"""Builds a network in the kernel, from namespaces, bridges and shaped links."""
