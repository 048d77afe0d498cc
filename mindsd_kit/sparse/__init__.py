"""Sparse attention under a config: the methods, their planning, and the engine that decides each call."""
