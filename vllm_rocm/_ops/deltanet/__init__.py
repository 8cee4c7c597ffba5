"""Gated DeltaNet: a short convolution, and then the gated delta rule."""
