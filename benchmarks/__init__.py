"""The project's own studies. They are not installed; run each from the source folder as `python -m benchmarks.NAME`."""
