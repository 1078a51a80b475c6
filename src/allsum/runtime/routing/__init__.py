"""The paths that a network offers, and the routes over those that work. Pure: no sockets."""
