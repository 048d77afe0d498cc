"""Checks and benchmarks that run on the user's own machine."""
