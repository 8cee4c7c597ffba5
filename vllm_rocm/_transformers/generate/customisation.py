"""Finds what a user has changed in a model. The fused decoder runs none of its modules, and would skip that."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from vllm_rocm._runtime import torch_internals
from vllm_rocm._transformers.attention.choice import previous_name
from vllm_rocm._transformers.generate.describe.mlp import has_experts
from vllm_rocm._transformers.generate.describe.model import Family
from vllm_rocm._transformers.layers.deltanet import AcceleratedDeltaNet
from vllm_rocm._transformers.layers.experts import AcceleratedExperts
from vllm_rocm._transformers.layers.norms import AcceleratedNorm
from vllm_rocm._transformers.layers.stock_code import has_own_forward, is_stock, module_of

# The modules within a body whose code the decoder stands in for, by their last names.
_BLOCKS = {
    "rotary_emb", "self_attn", "linear_attn", "mlp", "block_sparse_moe", "router", "experts", "indexer", "ple",
    "ple_embedding", "attn_hyper_connection", "mlp_hyper_connection", "hyper_connection_mixer",
}  # fmt: skip

# The ordinary loop calls these for a prompt or a step: methods of the model or of its modules, and functions in its
# family's file.
_STEP_METHODS = ("_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_MODULE_METHODS = ("get_placeholder_mask", "_deepstack_process", "_shift_right_ignore_eos", "_short_conv")
_STEP_FUNCTIONS = (
    "apply_rotary_pos_emb", "_apply_rotary_emb", "rotate_half", "repeat_kv", "apply_rotary_pos_emb_interleave",
    "create_causal_mask", "create_sliding_window_causal_mask", "create_masks_for_generate",
    "create_recurrent_attention_mask", "create_masks_for_vision_model", "get_block_sequence_ids_for_mask",
    "get_llama_4_attn_scale", "create_compression_mask", "prepare_compression_groups", "select_compression_indices",
    "select_topk_indices", "build_attention_mask_from_topk",
)  # fmt: skip


def why_customised(model: Any, family: Family) -> str | None:
    if any(torch_internals.global_hook_tables()):
        return "a forward hook is registered for every module"
    homes = [f"transformers.models.{each}.modeling_{each}" for each in (family.package, *family.text_packages)]
    if reason := _why_foreign([model], homes, family):
        return reason
    if not {"lm_head", family.body} <= dict(model.named_modules(remove_duplicate=False)).keys():
        return "the model lacks its head or its language model"
    if reason := _why_foreign(_blocks_of(model, family), homes, family):
        return reason
    body = model.get_submodule(family.body)
    modules = {"the model": model, "model": model.model}
    modules |= body.named_modules(prefix=family.body)
    modules |= model.lm_head.named_modules(prefix="lm_head")
    for name, module in modules.items():
        if reason := _why_instance_differs(module):
            return f"{name} {reason}"

    files = [vars(sys.modules[home]) for home in homes if home in sys.modules]
    for name, function in _code_of_a_step(model, body, files, list(modules.values())):
        if not is_stock(function):
            return f"{name} has been replaced"
    return None


def _blocks_of(model: Any, family: Family) -> Iterator[nn.Module]:
    """Each comes before its parts are read, because a block of another class may not have them."""
    yield model.model
    body = model.get_submodule(family.body)
    yield body
    yield from body.layers
    for path, block in body.named_modules():
        if path.rpartition(".")[2] in _BLOCKS:
            yield block
            if has_experts(block):
                yield from (child for name, child in block.named_children() if name != "shared_expert_gate")


def _why_foreign(blocks: Iterable[nn.Module], homes: list[str], family: Family) -> str | None:
    known = set()
    for block in blocks:
        kind = block._original if isinstance(block, AcceleratedExperts | AcceleratedDeltaNet) else type(block)
        if kind not in known:
            forward = inspect.unwrap(getattr(kind, "forward", kind))
            if module_of(forward) not in homes:
                return f"{kind.__name__} does not run transformers' own code for {family.package}"
            known.add(kind)
    return None


def _why_instance_differs(module: nn.Module) -> str | None:
    # transformers' own hooks only collect outputs, when those are asked for.
    for hook in torch_internals.hooks_of(module):
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            return "has a forward hook"
    if "_hf_hook" in module.__dict__:
        return "has a hook of the accelerate library"
    if has_own_forward(module):
        return "has had its forward replaced"
    if module.training and type(module) is nn.Dropout and module.p:
        return "applies dropout"
    return None


def _code_of_a_step(
    model: Any, body: Any, files: list[dict[str, Any]], modules: list[Any]
) -> Iterator[tuple[str, Any]]:
    yield "the attention's mask function", ALL_MASK_ATTENTION_FUNCTIONS.get(previous_name(body.config))
    yield from ((name, getattr(model, name)) for name in _STEP_METHODS)
    yield from ((name, file.get(name)) for file in files for name in _STEP_FUNCTIONS)
    yield from ((name, vars(module).get(name)) for module in modules for name in _MODULE_METHODS)
    for kind in set(map(type, modules)):
        yield from ((name, getattr(kind, name, None)) for name in _MODULE_METHODS)
        yield f"{kind.__name__}.__call__", kind.__call__
        # A norm's formula was probed, whoever wrote it.
        owners = () if issubclass(kind, AcceleratedNorm) else kind.__mro__
        yield from ((f"{owner.__name__}.forward", vars(owner).get("forward")) for owner in owners)
