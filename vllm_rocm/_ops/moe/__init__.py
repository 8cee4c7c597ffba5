"""Mixtures of experts: the routing of tokens, and the experts' MLPs."""

from vllm_rocm._pickles import old_names_in

__getattr__ = old_names_in(__name__)
