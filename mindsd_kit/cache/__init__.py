"""The step cache's arithmetic: which steps run, what stands in for the others, and how those are corrected."""
