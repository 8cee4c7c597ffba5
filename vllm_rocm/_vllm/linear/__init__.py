"""vLLM's linear layers, in every weight format."""
