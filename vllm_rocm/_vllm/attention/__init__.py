"""vLLM's layers that keep a cache: attention, latent attention and Gated DeltaNet."""
