"""`mindsd serve`: a Session behind HTTP, on Ray Serve. Only worker.py imports torch."""
