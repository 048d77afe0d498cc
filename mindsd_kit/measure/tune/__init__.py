"""`tune`, and its search."""
