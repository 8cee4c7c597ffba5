"""vLLM's mixtures of experts."""
