"""The step cache's arithmetic, which knows tensors and schedulers but no model. `window.py` ties it together."""
