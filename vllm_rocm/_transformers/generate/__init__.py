"""Runs `generate` on the fused decoder."""
