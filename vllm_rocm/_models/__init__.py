"""Puts the layers of whole models on our kernels."""
