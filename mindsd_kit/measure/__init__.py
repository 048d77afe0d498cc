"""Benchmarks: each result is checked, then timed beside its peers."""
