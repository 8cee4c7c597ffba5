"""`accelerate`."""

from typing import TypeVar

from torch import nn

from vllm_rocm._models.attention import swap_attention
from vllm_rocm._models.linears import quantize_linears, swap_linears
from vllm_rocm._models.norms import swap_norms

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, int4: bool = False) -> Model:
    """Puts a model's layers on our kernels, in place, and returns it. Safe to call twice.

    Every plain `nn.Linear` is swapped, and so are the norms and attention of Llama, Qwen, Gemma and Mistral models.
    Ties, hooks and `state_dict` keys stay as they are, except that `int4` replaces each untied linear weight with an
    `Int4Weight`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    if int4:
        quantize_linears(model)
    swap_linears(model)
    swap_norms(model)
    swap_attention(model)
    return model
