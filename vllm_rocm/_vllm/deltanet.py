"""The Gated DeltaNet layer of Qwen3-Next and Qwen3.5: everything between its projections, in one op of vLLM's."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor import custom_op
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from vllm_rocm._decode.deltanet import Recurrence
from vllm_rocm._decode.projection import Norm
from vllm_rocm._ops.definition import layer_calls
from vllm_rocm._ops.layers import DeltaNetLayer
from vllm_rocm._ops.norm import gated_rms_norm
from vllm_rocm._runtime.trace import TORCH
from vllm_rocm._vllm import hooks, report, self_check
from vllm_rocm._vllm.policy import Policy

_THEIRS = gdn.QwenGatedDeltaNetAttention


class QwenGatedDeltaNetAttention(_THEIRS):  # type: ignore[misc, valid-type]
    policy: ClassVar[Policy]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_ours = not report.leaves("deltanet", self._why_not())
        if not self.is_ours:
            return
        self._forward_method = self._forward
        self.leaves_prefill = report.leaves("deltanet", self._why_not_prefill())
        if not self.leaves_prefill:
            # We keep no state from the middle of a prompt, so vLLM must end a chunk wherever it wants to cache one.
            self._checkpoint_alignment = None

    def _why_not(self) -> str | None:
        dtype = self.model_config.dtype
        if self.speculative_config is not None or self.use_replayssm:
            return "it keeps a state for each draft token, or replays one"
        if self.beta_scale != 1.0 or self.activation not in ("silu", "swish") or self.conv1d.bias is not None:
            return "the layer scales beta, or its convolution has a bias or another activation"
        if self.get_state_dtype()[0] != dtype:
            return "the convolution's state is not in the model's dtype"
        if gdn.GDN_AITER_TRITON_AVAILABLE and not self.policy.prefers_ours:
            return "AITER is on"
        heads = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        sizes = DeltaNetLayer("", *heads, self.head_k_dim, self.head_v_dim, self.conv_kernel_size)
        for op, call in layer_calls(sizes, 1, dtype, "meta"):
            if (route := op.decide(self.policy.cards[0], *call.arguments).route).op == TORCH:
                return route.reason
        return self_check.why_not("deltanet", dtype)

    def _why_not_prefill(self) -> str | None:
        named, chosen = gdn._resolve_gdn_prefill_backend(self.vllm_config)
        if named == "auto" and (chosen == "triton" or self.policy.prefers_ours):
            return None
        return f"a batch has prefills, for which its backend is {chosen}"

    def _forward(self, hidden_states: Tensor) -> Tensor:
        qkvz, _ = self.in_proj_qkvz(hidden_states)
        ba, _ = self.in_proj_ba(hidden_states)
        heads = hidden_states.new_empty(hidden_states.shape[0], self.num_v_heads // self.tp_size, self.head_v_dim)
        # vLLM splits its graphs at this op, which calls the method below.
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(qkvz, ba, heads, gdn._encode_layer_name(self.prefix))
        return self.out_proj(heads.flatten(1))[0]

    def _forward_core_fused_norm_packed(self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        if not self.is_ours:
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)
            return
        batches = get_forward_context().attn_metadata
        batch = batches.get(self.prefix) if isinstance(batches, dict) else None
        if self.leaves_prefill and (batch is None or batch.num_prefills):
            heads = self._their_heads(mixed_qkvz, ba)
        elif batch is None:
            heads = self._heads(mixed_qkvz, ba, *self._empty_batch(mixed_qkvz), has_prompts=True)
        else:
            heads = self._heads(mixed_qkvz, ba, *self._sequences(batch), has_prompts=batch.num_prefills > 0)
        core_attn_out.copy_(heads)

    def _sequences(self, batch: Any) -> tuple[list[Tensor], Tensor, Tensor]:
        """The states, the starts and the slots. vLLM's slot 0 stands for padding, so ours start after it."""
        conv_state, state = self.kv_cache[:2]
        if batch.num_prefills:
            # A new sequence finds whatever was last in its slot. Clearing slot 0 for the others spares a wait.
            stale = batch.prefill_state_indices.masked_fill(batch.prefill_has_initial_state, 0).clamp_(min=0).long()
            conv_state.index_fill_(0, stale, 0)
            state.index_fill_(0, stale, 0)
        states = [conv_state[1:] if gdn.is_conv_state_dim_first() else conv_state[1:].mT, state[1:].mT]
        starts = batch.non_spec_query_start_loc
        return states, starts, batch.non_spec_state_indices_tensor[: len(starts) - 1] - 1

    def _empty_batch(self, like: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """One sequence that is skipped. vLLM is measuring its memory, which must include our workspace."""
        conv_state = like.new_empty(1, len(self.conv1d.weight), self.conv_kernel_size)
        state = like.new_empty(1, self.num_v_heads // self.tp_size, self.head_k_dim, self.head_v_dim)
        starts = like.new_zeros(2, dtype=torch.int32)
        return [conv_state, state], starts, starts[:1] - 1

    def _heads(
        self, qkvz: Tensor, ba: Tensor, states: list[Tensor], starts: Tensor, slots: Tensor, *, has_prompts: bool
    ) -> Tensor:
        sizes = self.num_k_heads // self.tp_size, self.head_k_dim, self.head_v_dim
        recurrence = Recurrence(self.conv1d.weight[:, 0], self.A_log, self.dt_bias, *sizes)
        projected = (qkvz, ba) if self.gqa_interleaved_layout else self._four_parts(qkvz, ba)
        # Only the token-by-token kernel applies the norm, and a prompt is several times faster in chunks.
        if self.norm.activation == "silu" and not has_prompts:
            return recurrence(projected, states, starts, slots, Norm(self.norm.weight, self.norm.eps, 0.0))[0]
        heads, z = recurrence(projected, states, starts, slots, None)
        return gated_rms_norm(heads, z.flatten(1, 2), self.norm.weight, self.norm.eps, activation=self.norm.activation)

    def _four_parts(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        """The convolution's channels, z, b and a."""
        return *qkvz.tensor_split([len(self.conv1d.weight)], 1), *self.split_ba(ba)

    def _their_heads(self, qkvz: Tensor, ba: Tensor) -> Tensor:
        if self.gqa_interleaved_layout:
            q, k, v, z, b, a = self.fix_query_key_value_ordering(qkvz, ba)
            channels = torch.cat([each.flatten(1) for each in (q, k, v)], 1)
        else:
            channels, z, b, a = self._four_parts(qkvz, ba)
        heads = qkvz.new_zeros(len(qkvz), self.num_v_heads // self.tp_size, self.head_v_dim)
        self._forward_core(channels, b, a, heads)
        return self.norm(heads, z.reshape(heads.shape))


def prepare() -> None:
    options = (
        "config vllm_config prefix gqa_interleaved_layout reduce_results overlap_ba_proj fused_gdn_gated_rms_norm "
        "norm_eps a_log_dtype"
    )
    attributes = "beta_scale use_replayssm _checkpoint_alignment _forward_method vllm_config"
    fields = "non_spec_query_start_loc non_spec_state_indices_tensor prefill_state_indices prefill_has_initial_state"
    hooks.require_parameters(_THEIRS.__init__, options)
    hooks.require_parameters(_THEIRS._forward_core, "mixed_qkv b a core_attn_out")
    hooks.require_parameters(_THEIRS._forward_core_fused_norm_packed, "mixed_qkvz ba core_attn_out")
    hooks.require_instance_attributes(_THEIRS, attributes)
    hooks.require_attributes(GDNAttentionMetadata, fields)
    hooks.require_attributes(gdn, "GDN_AITER_TRITON_AVAILABLE _resolve_gdn_prefill_backend _encode_layer_name")


def take_over(policy: Policy) -> None:
    if _THEIRS.__name__ in custom_op.op_registry_oot:
        raise hooks.HookChangedError(f"another plugin has replaced {_THEIRS.__name__}")
    QwenGatedDeltaNetAttention.policy = policy
    _THEIRS.register_oot(QwenGatedDeltaNetAttention)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return isinstance(layer, QwenGatedDeltaNetAttention) and layer.is_ours
