"""What the decoder keeps of earlier tokens."""
