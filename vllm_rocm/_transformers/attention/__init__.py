"""Our attention, behind transformers' AttentionInterface."""

from vllm_rocm._pickles import old_names_in

__getattr__ = old_names_in(__name__)
