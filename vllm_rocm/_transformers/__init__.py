"""Puts the layers of transformers models on our kernels."""
