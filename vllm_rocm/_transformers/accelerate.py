"""`accelerate`."""

import warnings
from typing import TypeVar

from torch import nn

from vllm_rocm._transformers import pages  # noqa: F401  (An exported program needs its ops.)
from vllm_rocm._transformers.coverage import Coverage, parts_of
from vllm_rocm._transformers.deltanet import swap_deltanets
from vllm_rocm._transformers.experts import swap_experts
from vllm_rocm._transformers.linears import swap_linears
from vllm_rocm._transformers.norms import swap_norms
from vllm_rocm._transformers.presence import has_transformers_code, has_transformers_models, why_transformers_is_too_old
from vllm_rocm._transformers.slots import formats_of, quantize_slots, quantized_weights
from vllm_rocm._weights.int4 import Int4Weight

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, int4: bool = False) -> Model:
    """Puts a model's layers on our kernels, in place. It is safe to call twice.

    It takes every plain `nn.Linear`, every RMS norm whose formula our ops compute, Qwen's Gated DeltaNet, and the
    attention and the experts of any model that uses transformers' interfaces for those. Ties, hooks and `state_dict`
    keys stay as they are, except for the weights that `int4` replaces.
    It warns if most of a token's weight bytes are left to torch.

    Args:
        model: Any torch module, usually a transformers model.
        int4: Replaces each untied linear weight, and the experts', with an `Int4Weight`, whose groups have the ranges
            of least error. Routers and adapters stay as they are. A weight that is quantized already keeps its format.

    Returns:
        `model` itself.

    Raises:
        TypeError: if `model` is not a module.
        ValueError: if a weight can't be quantized. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model is a {type(model).__name__}; expected a torch.nn.Module")
    offloaded = quantize_slots(model) if int4 else []
    for reason in swap_layers(model):
        _warn(f"attention stays transformers' own: {reason}")
    if offloaded:
        _warn(f"{len(offloaded)} layers, such as {offloaded[0]}, stay dense because their weights are offloaded")
    if int4 and (others := [w for w in quantized_weights(model).values() if not isinstance(w, Int4Weight)]):
        _warn(f"{len(others)} layers stay {formats_of(others)}, because a second rounding would add to their error")
    if int4 and has_transformers_models():
        from vllm_rocm._transformers.models import teach_every_model_to_save

        teach_every_model_to_save()
    coverage = Coverage.of(parts_of(model))
    if coverage.share < 0.5:
        _warn(coverage.summary())
    return model


def swap_layers(model: nn.Module) -> list[str]:
    """Returns the reasons why the attention of some layers stays as it is."""
    swap_linears(model)
    swap_norms(model)
    swap_experts(model)
    if not has_transformers_code(model):
        return []
    if reason := why_transformers_is_too_old():
        return [reason]
    from vllm_rocm._transformers.models import swap_models

    swap_deltanets(model)
    return swap_models(model)


def _warn(message: str) -> None:
    warnings.warn(f"vllm_rocm: {message}", stacklevel=3)
