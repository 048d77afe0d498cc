"""Makes results with a loaded pipeline. Notes and warnings go to the package's logger."""
