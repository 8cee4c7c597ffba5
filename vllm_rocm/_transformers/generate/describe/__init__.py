"""Turns a model's modules into the fused decoder's blocks. Each function raises UnsupportedError if it can't."""
