"""Presents quantized experts that are stacked in one tensor as layers of their own, which is how most are stored.

experts.down_proj, experts.down_proj_weight_scale  ->  experts.0.down_proj.weight, experts.0.down_proj.weight_scale
"""

import functools
from typing import Any

from torch import Tensor
from transformers.core_model_loading import Concatenate, Transpose
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from vllm_rocm._transformers.checkpoint.matching import KeyMapping
from vllm_rocm._transformers.checkpoint.methods.schemes import calibrated_by
from vllm_rocm._transformers.checkpoint.stored import Stored, StoredTensor
from vllm_rocm._transformers.checkpoint.stored_experts import OF_ONE_EXPERT, module_name
from vllm_rocm._transformers.layers import experts
from vllm_rocm._weights.block import nvfp4

# What follows a projection's name in that of its codes. fp8 codes may have the bare name.
_CODE_ENDINGS = (".weight_packed", ".qweight", ".weight", "_blocks", "_packed", "")
# Where a part's name is joined to the projection's by an underscore, its name in a linear layer.
_PARTS = {
    "": "weight", "_blocks": "weight_packed", "_packed": "weight_packed", "_scales": "weight_scale",
    "_scale": "weight_scale", "_weight_scale": "weight_scale", "_scale_inv": "weight_scale_inv",
    "_zero_point": "weight_zero_point", "_shape": "weight_shape", "_weight_scale_2": "weight_scale_2",
    "_global_scale": "weight_global_scale",
}  # fmt: skip


def unstack(model: Any, stored: Stored) -> None:
    """In `stored`, the stacked tensors give way to ones that read a single expert."""
    names = KeyMapping(model)
    for key in [key for key, tensor in stored.items() if len(tensor.shape) > 2 and tensor.holds_codes()]:
        if key not in stored:
            continue
        base = key.removesuffix(next(ending for ending in _CODE_ENDINGS if key.endswith(ending)))
        for dense_name in (base, f"{base}.weight"):
            (target, *_), _ = names.targets_of(dense_name)
            if target in names.blanks and target.rpartition(".")[2] in experts.PROJECTIONS:
                _require_plain_conversion(names, dense_name, key)
                _unstack_projection(model, stored, base, stored[key], target)
                break


def separately_stored(model: Any, stored: Stored) -> list[str]:
    """The modules, such as Llama 4's experts, that can take their layers only as a list of `nn.Linear`s."""
    names = KeyMapping(model)
    prefixes = {found[1] for found in map(OF_ONE_EXPERT.fullmatch, stored) if found}
    stored_modules = {module_name(names, prefix) for prefix in prefixes}
    return [name for name, module in model.named_modules() if name in stored_modules and needs_a_list(module)]


def needs_a_list(module: Any) -> bool:
    return type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION and not experts.uses_the_interface(module)


def _require_plain_conversion(names: KeyMapping, dense_name: str, key: str) -> None:
    """We join a gate to its up, and tell a transposed matrix by its shape. No other step of transformers' is known."""
    if any(type(step) not in (Concatenate, Transpose) for step in names.steps_of(dense_name)):
        raise ValueError(f"{key} is quantized, which is unsupported for experts that transformers rearranges")


def _unstack_projection(model: Any, stored: Stored, base: str, codes: StoredTensor, target: str) -> None:
    name, _, projection = target.rpartition(".")
    module = model.get_submodule(name)
    if not experts.uses_the_interface(module) and not needs_a_list(module):
        raise ValueError(f"{codes.name} is quantized, which is unsupported for a {type(module).__name__}")
    is_transposed = getattr(module, "is_transposed", True)  # Llama 4's are, and have no such flag.
    parameter = getattr(module, projection)
    count, m, k = (parameter.mT if is_transposed else parameter).shape
    layer = base.rpartition(".")[2]
    if layer in ("gate_proj", "up_proj"):
        m //= 2
    else:
        layer = projection
    # Packed codes run along a row. Where the shape of a byte for each weight can't tell, it is the module's.
    needs_turning = codes.shape[1:] == (k, m) and codes.dtype.itemsize == 1 and (m != k or is_transposed)

    parts = _parts_of(stored, base)
    if not any("scale" in part for part in parts):
        raise ValueError(f"{codes.name} has no scales: a tensor such as {base}_scales is missing")
    if "weight_scale_2" in parts and "weight_scale" in parts:  # ModelOpt turns NVFP4's tensors after it packs them.
        turned = (k // 2, m), (k // nvfp4.GROUP, m)
        needs_turning = (codes.shape[1:], stored[parts["weight_scale"]].shape[1:]) == turned
    for part, key in parts.items():
        tensor = stored.pop(key)
        if part == "weight_shape":
            continue  # It is that of the stack, and the codes' own shape is checked.
        if tensor.shape[:1] not in ((), (1,), (count,)):
            raise ValueError(f"{key} holds {tensor.shape[0]} experts, and config.json gives it {count}")
        for expert in range(count):
            piece = tensor.at(expert) if tensor.shape[:1] == (count,) else tensor
            piece = piece.mapped(functools.partial(_as_in_a_layer, m, needs_turning))
            if needs_a_list(module) and layer == "gate_up_proj":
                for half, half_name in enumerate(("gate_proj", "up_proj")):
                    stored[f"{name}.{expert}.{half_name}.{part}"] = piece.mapped(functools.partial(_half, half))
            else:
                stored[f"{name}.{expert}.{layer}.{part}"] = piece


def _parts_of(stored: Stored, base: str) -> dict[str, str]:
    """By the name that each part has in a linear layer, its key."""
    parts = {}
    for key in (key for key in stored if key.startswith(base) and not calibrated_by(key)):
        ending = key.removeprefix(base)
        if ending.startswith(".") or ending in _PARTS:
            parts[_PARTS.get(ending, ending[1:])] = key
        elif ending != "_bias":
            raise ValueError(f"{key} is unsupported in quantized experts, and may change the result")
    return parts


def _as_in_a_layer(m: int, needs_turning: bool, tensor: Tensor) -> Tensor:
    if tensor.dim() == 3:
        return tensor.flatten(1)  # gpt-oss has an axis for the bytes of a group.
    if tensor.dim() == 2 and needs_turning and tensor.shape != (m, 1):
        return tensor.T.contiguous()
    return tensor


def _half(index: int, tensor: Tensor) -> Tensor:
    """One scale may serve both halves."""
    return tensor.chunk(2)[index].clone() if tensor.dim() and len(tensor) > 1 else tensor
