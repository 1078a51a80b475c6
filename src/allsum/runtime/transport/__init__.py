"""Makes, authenticates and watches connections. The core moves the bytes over them."""
