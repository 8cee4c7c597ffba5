"""Finds what a user has changed in a model. The fused decoder runs none of its modules, and would skip that."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from vllm_rocm._transformers.attention_choice import previous_name
from vllm_rocm._transformers.classes import has_own_forward, is_stock, wrapped_functions
from vllm_rocm._transformers.deltanet import AcceleratedDeltaNet
from vllm_rocm._transformers.experts import AcceleratedExperts
from vllm_rocm._transformers.families import Family
from vllm_rocm._transformers.norms import Norm

# The ordinary loop calls these at every step: methods of the model, and functions in its family's file.
_STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_STEP_FUNCTIONS = (
    "apply_rotary_pos_emb", "_apply_rotary_emb", "rotate_half", "repeat_kv", "apply_rotary_pos_emb_interleave",
    "create_causal_mask", "create_sliding_window_causal_mask", "create_masks_for_generate",
    "create_recurrent_attention_mask",
)  # fmt: skip


def why_customised(model: Any, family: Family) -> str | None:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "a forward hook is registered for every module"
    file = sys.modules.get(f"transformers.models.{family.folder}.modeling_{family.folder}")
    home = vars(file) if file else {}
    if reason := _why_foreign([model], home, family):
        return reason
    body = model.get_submodule(family.body)
    modules = {"the model": model, "model": model.model}
    modules |= body.named_modules(prefix=family.body)
    modules |= model.lm_head.named_modules(prefix="lm_head")
    for name, module in modules.items():
        if reason := _why_instance_differs(module):
            return f"{name} {reason}"

    for name, function in _code_of_a_step(model, body, home, {type(module) for module in modules.values()}):
        if not is_stock(function):
            return f"{name} has been replaced"
    blocks = [getattr(layer, name, layer) for layer in body.layers for name in ("", "self_attn", "linear_attn", "mlp")]
    for mlp in (layer.mlp for layer in body.layers if family.selection and "experts" in layer.mlp._modules):
        blocks += (child for name, child in mlp.named_children() if name != family.shared_expert_gate)
    return _why_foreign([model.model, body, body.rotary_emb, *blocks], home, family)


def _why_foreign(modules: Iterable[nn.Module], home: dict[str, Any], family: Family) -> str | None:
    ours = AcceleratedExperts, AcceleratedDeltaNet
    for kind in {module._original if isinstance(module, ours) else type(module) for module in modules}:
        *_, forward = wrapped_functions(kind.forward)
        if getattr(forward, "__globals__", None) is not home:
            return f"{kind.__name__} does not run transformers' own code for {family.folder}"
    return None


def _why_instance_differs(module: nn.Module) -> str | None:
    # transformers' own hooks only collect outputs, when those are asked for.
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            return "has a forward hook"
    if "_hf_hook" in module.__dict__:
        return "has a hook of the accelerate library"
    if has_own_forward(module):
        return "has had its forward replaced"
    if module.training and type(module) is nn.Dropout and module.p:
        return "applies dropout"
    return None


def _code_of_a_step(model: Any, body: Any, home: dict[str, Any], kinds: set[Any]) -> Iterator[tuple[str, Any]]:
    yield "the attention's mask function", ALL_MASK_ATTENTION_FUNCTIONS.get(previous_name(body.config))
    yield from ((name, getattr(model, name)) for name in _STEP_METHODS)
    yield from ((name, home.get(name)) for name in _STEP_FUNCTIONS)
    for kind in kinds:
        yield f"{kind.__name__}.__call__", kind.__call__
        # A norm's formula was probed, whoever wrote it.
        owners = () if issubclass(kind, Norm) else kind.__mro__
        yield from ((f"{owner.__name__}.forward", vars(owner).get("forward")) for owner in owners)
