"""Back ends execute block plans."""
