"""The memory plan: what a pipeline needs, where its weights lie, and how they reach the device in time."""
