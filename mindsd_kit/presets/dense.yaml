# A baseline: every attention call stays as it is.
version: 1
method: dense
