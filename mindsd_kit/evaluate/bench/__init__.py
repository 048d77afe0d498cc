"""Speed and precision benchmarks, each beside its peer."""
