"""What the examples and benchmarks share: their flags, and running methods over seeds."""
