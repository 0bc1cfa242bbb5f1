"""Benchmarks with methods of their own."""
