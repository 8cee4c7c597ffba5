"""The Gated DeltaNet layers of Qwen's hybrid models. transformers has no interface for them without `kernels`."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm import _plan
from vllm_rocm._ops.core.eligibility import card_for, needs_gradient
from vllm_rocm._ops.core.layers import DeltaNetLayer
from vllm_rocm._ops.deltanet.recurrence import Recurrence
from vllm_rocm._pickles import pickled_as
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import record_fallback
from vllm_rocm._transformers.layers.classes import Subclassed, extend_class
from vllm_rocm._transformers.layers.norms import SigmoidGatedNorm
from vllm_rocm._transformers.layers.stock_code import is_stock

_SEPARATE = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_PROJECTIONS = {
    "transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet": ("in_proj_qkvz", "in_proj_ba"),
    "transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet": _SEPARATE,
    "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeGatedDeltaNet": _SEPARATE,
    "transformers.models.qwen4.modeling_qwen4.Qwen4TextGatedDeltaNet": _SEPARATE,
    "transformers.models.qwen4_moe.modeling_qwen4_moe.Qwen4MoeTextGatedDeltaNet": _SEPARATE,
    "transformers.models.qwen4_exp.modeling_qwen4_exp.Qwen4ExpTextGatedDeltaNet": _SEPARATE,
}

# The stock forward calls these, and ours would skip a replacement.
_FUNCTIONS = (
    "apply_mask_to_padding_states", "causal_conv1d_forward", "causal_conv1d_fn", "causal_conv1d_update",
    "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", "l2norm",
)  # fmt: skip
_METHODS = ("forward", "fix_query_key_value_ordering")


@pickled_as("AcceleratedDeltaNet")
class AcceleratedDeltaNet(Subclassed):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # As a decorator, this would make `import vllm_rocm` import Dynamo, which takes a second.
        for function in (_why_code_differs, _why_no_kernel):
            torch.compiler.assume_constant_result(function)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        try:
            x, cache, mask = self._checked_call(*args, **kwargs)
        except UnsupportedError as error:
            record_fallback(error.args[0])
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        batch, length, _ = x.shape
        if mask is not None:
            x = (x * mask[:, :, None]).to(x.dtype)
        projected = [getattr(self, name)(x).flatten(0, 1) for name in self.projection_names()]
        slots = torch.arange(batch + 1, dtype=torch.int32, device=x.device)
        out, z = self.as_values()(projected, self._states(cache, x), slots * length, slots[:-1], None)
        if cache is not None:
            cache.layers[self.layer_idx].cumulative_length_linear.add_(length)
        normed = self.norm(out.flatten(0, 1), z.reshape(-1, self.head_v_dim))
        return self.out_proj(normed.view(batch, length, -1))

    def projection_names(self) -> tuple[str, ...]:
        return _PROJECTIONS[_full_name(self._original)]

    def as_layer(self: Any, name: str) -> DeltaNetLayer:
        sizes = self.num_k_heads, self.num_v_heads, self.head_k_dim, self.head_v_dim
        return DeltaNetLayer(name, *sizes, self.conv1d.weight.shape[2])

    def as_values(self: Any) -> Recurrence:
        weights = (weight.detach() for weight in (self.conv1d.weight.squeeze(1), self.A_log, self.dt_bias))
        sizes = self.num_k_heads, self.head_k_dim, self.head_v_dim
        return Recurrence(*weights, *sizes, isinstance(self.norm, SigmoidGatedNorm))  # type: ignore[call-arg]

    def why_not(self: Any, *, normed: bool = False) -> str | None:
        """Why no call of this layer can reach our kernels."""
        if self.activation not in ("silu", "swish") or self.conv1d.bias is not None:
            return "the convolution has a bias, or an activation other than SiLU"
        if "fix_query_key_value_ordering" in self.__dict__:
            return "the layer's fix_query_key_value_ordering has been replaced"
        sizes = self.num_k_heads, self.num_v_heads, self.head_k_dim, self.head_v_dim, self.conv1d.weight.shape[2]
        if (DeltaNetLayer("", *sizes).channels, self.num_v_heads) != (len(self.conv1d.weight), len(self.A_log)):
            return "the layer's sizes are not those of its weights"
        return _why_code_differs(self._original) or _why_no_kernel(self.conv1d.weight.dtype, normed, *sizes)

    def _checked_call(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None,
        cache_params: Any = None, **options: Any,
    ) -> tuple[Tensor, Any, Tensor | None]:  # fmt: skip
        cache = cache_params if cache is None else cache
        if reason := self.why_not():
            raise UnsupportedError(reason)
        if options.get("cu_seq_lens_q") is not None or options.get("seq_idx") is not None:
            raise UnsupportedError("the layer was given packed sequences")
        if hidden_states.dtype != self.conv1d.weight.dtype or torch_internals.is_any_autocast_enabled():
            raise UnsupportedError("the layer's input is not of its own dtype, or autocast is on")
        if not hidden_states.numel():
            raise UnsupportedError("there are no tokens")
        if needs_gradient(hidden_states, *self.parameters()):
            raise UnsupportedError("autograd needs a gradient")
        states: list[Tensor] = []
        if cache is not None:
            held = cache.layers[self.layer_idx]
            if hasattr(held, "to_stock"):  # The fused decoder has left it.
                held.to_stock()
            if reason := _why_not_states(held):
                raise UnsupportedError(reason)
            states = [state for state in (held.conv_states[0], held.recurrent_states[0]) if state is not None]
        if any(len(state) != len(hidden_states) for state in states):
            raise UnsupportedError("the cache holds another number of sequences")
        if not torch.compiler.is_compiling():
            card_for([hidden_states, self.conv1d.weight, self.A_log, self.dt_bias, *states])
        return hidden_states, cache, attention_mask

    def _states(self: Any, cache: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """The cache's own, which the kernels update in place. A new sequence starts from zeros."""
        held = None if cache is None else cache.layers[self.layer_idx]
        if held is None or not held.has_previous_state[0]:
            channels, _, taps = self.conv1d.weight.shape
            conv_state = x.new_zeros(len(x), channels, taps)
            state = x.new_zeros(len(x), self.num_v_heads, self.head_k_dim, self.head_v_dim, dtype=torch.float32)
            if held is None:
                return conv_state, state
            cache.update_conv_state(conv_state[..., :0], self.layer_idx, conv_kernel_size=taps)
            cache.update_recurrent_state(state, self.layer_idx)
        return held.conv_states[0], held.recurrent_states[0]


def _why_not_states(held: Any) -> str | None:
    """Why a cache's layer can't have its states updated in place."""
    if _full_name(type(held)) != "transformers.cache_utils.LinearAttentionLayer":
        return f"the cache has a {type(held).__name__} for a recurrent layer"
    if held.record_past:
        return "the cache records past states, to roll back to them"
    if not torch.compiler.is_compiling() and not all(
        map(is_stock, (held.update_conv_state, held.update_recurrent_state))
    ):
        return "the cache's update has been replaced"
    return None


def swap_deltanets(model: nn.Module) -> None:
    for module in model.modules():
        if not isinstance(module, AcceleratedDeltaNet) and _full_name(type(module)) in _PROJECTIONS:
            extend_class(module, AcceleratedDeltaNet)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _why_code_differs(kind: type) -> str | None:
    home = vars(sys.modules[kind.__module__])
    code = {name: home.get(name) for name in _FUNCTIONS} | {name: getattr(kind, name, None) for name in _METHODS}
    return next((f"{name} has been replaced" for name, function in code.items() if not is_stock(function)), None)


def _why_no_kernel(dtype: torch.dtype, normed: bool, *sizes: int) -> str | None:
    layer = DeltaNetLayer("", *sizes)
    conv = _plan.ConvProblem(dtype, 1, 1, layer.channels, layer.taps, layer.taps)
    heads = layer.key_heads, layer.value_heads, layer.key_size, layer.value_size
    delta = _plan.DeltaProblem(dtype, torch.float32, 1, 1, *heads, 16, normed)
    return _plan.delta_unsupported(delta) or _plan.conv_unsupported(conv)
