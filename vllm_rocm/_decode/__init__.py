"""A decoder of our own, for one batch of up to 32 sequences. It knows tensors, and no library's models."""
