"""Attention over a paged KV cache, and the ops that fill that cache."""

from vllm_rocm._pickles import old_names_in

__getattr__ = old_names_in(__name__)
