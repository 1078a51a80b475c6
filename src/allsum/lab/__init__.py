"""The launcher, the network emulator and the benchmark."""
