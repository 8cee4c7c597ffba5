"""`accelerate`."""

from typing import TypeVar

from torch import nn

from vllm_rocm._transformers.attention import swap_attention
from vllm_rocm._transformers.linears import quantize_linears, swap_linears
from vllm_rocm._transformers.norms import swap_norms

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, int4: bool = False) -> Model:
    """Puts a model's layers on our kernels, in place. It is safe to call twice.

    Every plain `nn.Linear` is swapped, and so are the norms and attention of Llama, Qwen, Gemma and Mistral models.
    Ties, hooks and `state_dict` keys stay as they are, except for the weights that `int4` replaces.

    Args:
        model: Any torch module, usually a transformers model.
        int4: Replaces each untied linear weight with an `Int4Weight`, rounding to nearest.

    Returns:
        `model` itself.

    Raises:
        TypeError: if `model` is not a module.
        ValueError: if a weight can't be quantized. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model is a {type(model).__name__}; expected a torch.nn.Module")
    if int4:
        quantize_linears(model)
    swap_linears(model)
    swap_norms(model)
    swap_attention(model)
    return model
