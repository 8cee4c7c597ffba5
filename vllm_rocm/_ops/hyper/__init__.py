"""Hyper-connections, whose residual is several streams, and the n-gram layer that adds to those."""
