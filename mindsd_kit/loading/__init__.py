"""Finds, checks and loads the pipeline that a request names."""
