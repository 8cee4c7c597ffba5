"""GGUF files. `vllm-gguf-plugin` reads them and names their tensors, and ours are the layers that hold them."""
