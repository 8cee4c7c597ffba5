"""Mixtures of experts. vLLM's method for the format still creates and loads the weights, and ours computes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from vllm_rocm._ops.layers import ExpertsLayer
from vllm_rocm._ops.moe import MOE, Experts
from vllm_rocm._ops.moe_reference import ACTIVATIONS
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import TORCH
from vllm_rocm._vllm import hooks, report, self_check
from vllm_rocm._vllm.expert_formats import Format, format_of
from vllm_rocm._vllm.policy import Policy

_SIDES = ("w13", "w2")
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts")
# By vLLM's names: ours, and the limit, alpha and beta that it has built in.
_ACTIVATIONS = {
    "silu": ("silu", (None, None, None)),
    "gelu_tanh": ("gelu_tanh", (None, None, None)),
    "swigluoai": ("gpt_oss", (7.0, 1.702, 1.0)),
}


class OurMethod:
    """Goes before a method of vLLM's. Without a `moe_kernel`, vLLM runs the shared experts and reduces the result."""

    is_monolithic = False
    skip_forward_padding = False
    has_unpadded_output = False
    accepts_quantized_input = False

    format: Format
    activation: str
    exceeds_fp16: bool

    def maybe_roundup_sizes(self, hidden_size: int, width: int, *_: Any) -> tuple[int, int]:
        return hidden_size, _rounded_width(self.format, width)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self.exceeds_fp16 = max(self.format.convert(layer, side) for side in _SIDES)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:  # fmt: skip
        if layer.expert_map is not None:
            # A padding token's id of -1 indexes the added entry.
            topk_ids = F.pad(layer.expert_map, (0, 1), value=-1)[topk_ids]
        gate_up, down = (self.format.stack(layer, side) for side in _SIDES)
        is_interleaved = self.activation == "gpt_oss"
        experts = Experts(gate_up, down, ACTIVATIONS[self.activation], is_interleaved, self.exceeds_fp16)
        return MOE(*experts.arguments(x, topk_weights, topk_ids))


@functools.cache
def _ours_before(theirs: Any) -> type[OurMethod]:
    """It has their name, because vLLM's weight loaders tell the formats apart by that."""
    return type(theirs.__name__, (OurMethod, theirs), {})


def _rounded_width(stored: Format, width: int) -> int:
    return width + -width % stored.width_multiple


def _choose_method(policy: Policy, layer: Any, vllms_method: Callable[[], Any]) -> Any:
    if report.leaves("experts", _why_not_layer(layer)):
        return vllms_method()
    try:
        method = vllms_method()
    except (NotImplementedError, ValueError):
        # vLLM has no kernel for this card. Any other cause is raised again here.
        with skip_checkpoint_backend_selection():
            method = vllms_method()
        return _ours(policy, layer, method, None) or vllms_method()
    return _ours(policy, layer, method, getattr(method, "experts_cls", None)) or method


def _ours(policy: Policy, layer: Any, theirs: Any, vllms_kernel: type | None) -> OurMethod | None:
    try:
        stored = format_of(theirs)
        reason = policy.why_vllm_keeps(vllms_kernel) or _why_not_format(policy, layer, stored)
    except UnsupportedError as error:
        reason = str(error)
    if report.leaves("experts", reason):
        return None
    # Their constructor would look for a kernel again.
    their_class: Any = type(theirs)
    ours = object.__new__(_ours_before(their_class))
    vars(ours).update(vars(theirs), supports_pre_processed_weights=False)
    ours.format = stored
    ours.activation = _ACTIVATIONS[layer.activation.value][0]
    return ours


def _why_not_layer(layer: Any) -> str | None:
    config = layer.moe_config
    parallel = config.moe_parallel_config
    if type(layer).__name__ not in _LAYERS:
        return f"the layer is a {type(layer).__name__}"
    if config.is_lora_enabled:
        return "LoRA is on"
    if config.moe_backend != "auto":
        return f"--moe-backend is {config.moe_backend}"
    if parallel.use_all2all_kernels or parallel.enable_eplb or config.require_decomposed_backend:
        return "tokens or experts move between ranks"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "AITER fuses the shared experts"
    if layer.apply_router_weight_on_input:
        return "the router weighs the experts' inputs"
    if layer.activation.value not in _ACTIVATIONS:
        return f"the activation is {layer.activation.value}"
    settings = zip(_settings_of(layer), _ACTIVATIONS[layer.activation.value][1], strict=True)
    if any(setting not in (None, built_in) for setting, built_in in settings):
        return "the activation has a limit or a factor of its own"
    return None


def _settings_of(layer: Any) -> tuple[float | None, ...]:
    return layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta


def _why_not_format(policy: Policy, layer: Any, stored: Format) -> str | None:
    config = layer.moe_config
    if config.qat_activation_key or (stored.rounds_activations and envs.VLLM_STRICT_QUANT_SCHEME):
        return "the activations must be quantized"
    width = _rounded_width(stored, config.intermediate_size_per_partition)
    experts = config.num_local_experts
    sizes = ExpertsLayer("", experts, min(layer.top_k, experts), config.hidden_dim, width, *[stored.storage] * 2)
    call = MOE.layer_call(sizes, 1, layer.params_dtype, "meta")
    assert call is not None
    route = MOE.decide(policy.cards[0], *call.arguments).route
    return route.reason if route.op == TORCH else self_check.why_not("experts", layer.params_dtype)


def prepare() -> None:
    options = (
        "layer_name params_dtype moe_config quant_config expert_map_manager ckpt_gate_proj_name ckpt_down_proj_name "
        "ckpt_up_proj_name is_fused_checkpoint_transposed renormalize use_grouped_topk num_expert_group topk_group "
        "custom_routing_function scoring_func routed_scaling_factor swiglu_limit swiglu_alpha swiglu_beta "
        "e_score_correction_bias apply_router_weight_on_input hash_indices_table"
    )
    hooks.require_parameters(RoutedExperts.__init__, options)
    hooks.require_parameters(RoutedExperts._get_quant_method, "prefix quant_config moe_config")
    hooks.require_parameters(
        FusedMoEMethodBase.apply, "layer x topk_weights topk_ids shared_experts shared_experts_input"
    )


def take_over(policy: Policy) -> None:
    """`register_oot` matches a class by its exact name, so gpt-oss's subclass would escape it."""
    theirs = RoutedExperts._get_quant_method

    def get_quant_method(layer: Any, *arguments: Any) -> Any:
        return _choose_method(policy, layer, functools.partial(theirs, layer, *arguments))

    hooks.replace(RoutedExperts, "_get_quant_method", get_quant_method)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return isinstance(layer, RoutedExperts) and isinstance(layer.quant_method, OurMethod)
