"""Reads and writes checkpoints. `methods/` knows each way of storing quantized weights, and the rest knows none."""
