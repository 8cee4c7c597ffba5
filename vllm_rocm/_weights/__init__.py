"""The weight formats, and the checkpoint layouts that convert to them."""
