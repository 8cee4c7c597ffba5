"""int4 weights: their format, the checkpoint layouts that convert to it, and their product."""
