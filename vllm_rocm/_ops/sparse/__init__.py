"""Sparse attention: an indexer, the choice of each query's tokens, and attention over those."""
