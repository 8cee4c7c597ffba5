"""The commands of `vllm-rocm`."""
