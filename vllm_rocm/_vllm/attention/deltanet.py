"""The Gated DeltaNet layer of Qwen3-Next, Qwen3.5 and Flash-Next: all between its projections, in one op of vLLM's."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor import custom_op
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

from vllm_rocm._ops.core.counters import LazyCounters
from vllm_rocm._ops.core.definition import layer_calls
from vllm_rocm._ops.core.layers import DeltaNetLayer
from vllm_rocm._ops.deltanet.drafts import why_not_drafts
from vllm_rocm._ops.deltanet.recurrence import Recurrence
from vllm_rocm._ops.norm import gated_rms_norm
from vllm_rocm._runtime.trace import TORCH
from vllm_rocm._vllm import hooks, report, self_check, signatures
from vllm_rocm._vllm.policy import Policy

_THEIRS = gdn.QwenGatedDeltaNetAttention
_OPTIONS = (
    "config vllm_config prefix gqa_interleaved_layout reduce_results overlap_ba_proj fused_gdn_gated_rms_norm "
    "norm_eps a_log_dtype"
)
# We read a few of these. The others serve vLLM's own kernels, or options under which the layer is not ours.
_BATCH_FIELDS = (
    "num_prefills num_prefill_tokens num_decodes num_decode_tokens num_spec_decodes num_spec_decode_tokens "
    "num_actual_tokens checkpoint flashinfer_checkpoint_plan aiter_checkpoint_chunk_indices has_initial_state "
    "convolve_decodes_separately spec_query_start_loc non_spec_query_start_loc spec_state_indices_tensor "
    "non_spec_state_indices_tensor spec_sequence_masks spec_sequence_masks_cpu spec_token_indx non_spec_token_indx "
    "num_accepted_tokens uniform_spec_sequence_length write_pos_d is_flush_d replayssm_seq_lens_d "
    "replayssm_align_block_size chunk_indices chunk_offsets prefill_query_start_loc prefill_state_indices "
    "prefill_has_initial_state aiter_prefill_metadata nums_dict batch_ptr non_spec_query_lens_cpu "
    "token_chunk_offset_ptr"
)


class QwenGatedDeltaNetAttention(_THEIRS):  # type: ignore[misc, valid-type]
    policy: ClassVar[Policy]
    is_ours = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._counters = LazyCounters()
        with report.skipping_on_error("deltanet"):
            self.why_not_prefill = self._why_not_prefill()
            self.is_ours = not report.leaves("deltanet", signatures.new_option(self) or self._why_not())
        if self.is_ours and not self.why_not_prefill:
            # We keep no state from the middle of a prompt, so vLLM must end a chunk wherever it wants to cache one.
            self._checkpoint_alignment = None

    def _why_not(self) -> str | None:
        dtype = self.model_config.dtype
        if self.use_replayssm:
            return "use_replayssm is set, which keeps recent inputs in place of the current state"
        if self.beta_scale != 1.0 or self.activation not in ("silu", "swish") or self.conv1d.bias is not None:
            return "the layer scales beta, or its convolution has a bias or another activation"
        if self.norm.activation not in ("silu", "swish", "sigmoid"):
            return f"the gate's activation is {self.norm.activation}"
        if self.get_state_dtype()[0] != dtype:
            return "the convolution's state is not in the model's dtype"
        if gdn.GDN_AITER_TRITON_AVAILABLE and not self.policy.prefers_ours:
            return "AITER is on"
        heads = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        sizes = DeltaNetLayer("", *heads, self.head_k_dim, self.head_v_dim, self.conv_kernel_size)
        for op, call in layer_calls(sizes, 1, dtype, "meta"):
            if (route := op.decide(self.policy.cards[0], *call.arguments).route).op == TORCH:
                return route.reason
        self.why_not_in_place = why_not_drafts(sizes, self.num_spec, dtype, self.get_state_dtype()[1])
        if self.num_spec and self.why_not_in_place:
            return self.why_not_in_place
        variant = sizes, self.gqa_interleaved_layout, self.norm.activation, bool(self.why_not_prefill)
        return self_check.why_not("deltanet", dtype, *variant, self.num_spec > 0)

    def _why_not_prefill(self) -> str | None:
        named, chosen = gdn._resolve_gdn_prefill_backend(self.vllm_config)
        if named == "auto" and (chosen == "triton" or self.policy.replaces_hand_written):
            return None
        return f"a batch has prefills, for which its backend is {chosen}"

    def forward_hip(self, hidden_states: Tensor) -> Tensor:
        if not self.is_ours:
            return super().forward_hip(hidden_states)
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
        is_vllms_prefill = self.why_not_prefill and (batch is None or batch.num_prefills)
        if is_vllms_prefill or report.leaves_call("deltanet", batch and signatures.new_field(batch, _BATCH_FIELDS)):
            core_attn_out.copy_(self._their_heads(mixed_qkvz, ba))
        elif batch is None:
            core_attn_out.copy_(self._heads(mixed_qkvz, ba, *self._empty_batch(mixed_qkvz), has_prompts=True))
        elif not (batch.num_spec_decodes or batch.num_prefills or self.why_not_in_place):
            self._decode(core_attn_out, mixed_qkvz, ba, batch)
        elif not batch.num_spec_decodes:
            core_attn_out.copy_(
                self._heads(mixed_qkvz, ba, *self._sequences(batch), has_prompts=batch.num_prefills > 0)
            )
        elif not batch.num_prefills:
            self._check_drafts(core_attn_out, mixed_qkvz, ba, batch)
        else:
            self._mixed_batch(core_attn_out, mixed_qkvz, ba, batch)

    def _core_with_vllm(self, mixed_qkvz: Tensor, ba: Tensor, *args: Any, **kwargs: Any) -> None:
        """vLLM's method reads the projections in Qwen3.5's order only."""
        if self.is_ours and self.gqa_interleaved_layout:
            channels, z, b, a = self._their_parts(mixed_qkvz, ba)
            mixed_qkvz, ba = torch.cat([channels, z.flatten(1)], 1), torch.cat([b, a], 1)
        super()._forward_core_fused_norm_packed(mixed_qkvz, ba, *args, **kwargs)

    def _states(self) -> list[Tensor]:
        conv_state, state = self.kv_cache[:2]
        return [conv_state if gdn.is_conv_state_dim_first() else conv_state.mT, state.mT]

    def _sequences(self, batch: Any) -> tuple[list[Tensor], Tensor, Tensor]:
        """The states, the starts and the slots of the sequences without drafts.

        vLLM's slot 0 stands for padding, so ours start after it. The convolution's further places are for drafts.
        """
        if batch.num_prefills:
            # A new sequence finds whatever was last in its slot. Clearing slot 0 for the others spares a wait.
            stale = batch.prefill_state_indices.masked_fill(batch.prefill_has_initial_state, 0).clamp_(min=0).long()
            for cached in self.kv_cache[:2]:
                cached.index_fill_(0, stale, 0)
        conv_state, state = self._states()
        states = [conv_state[1:, :, : self.conv_kernel_size - 1], state[1:]]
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
        # Only the token-by-token kernels convolve or apply the norm, and a prompt is several times faster in chunks.
        counters = None if has_prompts else self._counters.on(qkvz.device)
        norm = None if has_prompts else (self.norm.weight, self.norm.eps)
        heads, z = self._recurrence()(self._projected(qkvz, ba), states, starts, slots, norm, counters)
        return heads if norm else self._normed(heads, z)

    def _decode(self, out: Tensor, qkvz: Tensor, ba: Tensor, batch: Any) -> None:
        """The drafts' kernel reads vLLM's own slots and writes to `out`, which spares two launches."""
        starts = batch.non_spec_query_start_loc
        slots = batch.non_spec_state_indices_tensor[: len(starts) - 1]
        # The counts of accepted tokens are clamped to the one column, so any integers will do.
        self._step_in_place(out, qkvz, ba, starts, slots[:, None], starts[1:])

    def _check_drafts(self, out: Tensor, qkvz: Tensor, ba: Tensor, batch: Any) -> None:
        """Under speculation even a decode without drafts comes here, to start from its last accepted state."""
        sequences = batch.spec_query_start_loc, batch.spec_state_indices_tensor, batch.num_accepted_tokens
        self._step_in_place(out, qkvz, ba, *sequences)

    def _step_in_place(
        self, out: Tensor, qkvz: Tensor, ba: Tensor, starts: Tensor, slots: Tensor, accepted: Tensor
    ) -> None:
        counters = self._counters.on(qkvz.device)
        if len(counters) < (needed := len(slots) * self.num_k_heads // self.tp_size):
            counters = qkvz.new_zeros(needed, dtype=torch.int32)
        norm = self.norm.weight, self.norm.eps
        sequences = starts, slots, accepted
        self._recurrence().check_drafts(out, self._projected(qkvz, ba), self._states(), *sequences, norm, counters)

    def _mixed_batch(self, out: Tensor, qkvz: Tensor, ba: Tensor, batch: Any) -> None:
        """Drafts and prefills. vLLM sorts a batch by length, so only a very short prefill can come before a draft."""
        if batch.spec_sequence_masks_cpu[: batch.num_spec_decodes].all():
            count = len(batch.spec_token_indx)
            self._check_drafts(out[:count], qkvz[:count], ba[:count], batch)
            out[count:] = self._heads(qkvz[count:], ba[count:], *self._sequences(batch), has_prompts=True)
            return
        drafts, prompts = batch.spec_token_indx, batch.non_spec_token_indx
        heads = out.new_empty(len(drafts), *out.shape[1:])
        self._check_drafts(heads, qkvz[drafts], ba[drafts], batch)
        out[drafts] = heads
        out[prompts] = self._heads(qkvz[prompts], ba[prompts], *self._sequences(batch), has_prompts=True)
        out[len(drafts) + len(prompts) :] = 0

    def _recurrence(self) -> Recurrence:
        sizes = self.num_k_heads // self.tp_size, self.head_k_dim, self.head_v_dim
        return Recurrence(self.conv1d.weight[:, 0], self.A_log, self.dt_bias, *sizes, self.norm.activation == "sigmoid")

    def _projected(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        return (qkvz, ba) if self.gqa_interleaved_layout else self._four_parts(qkvz, ba)

    def _normed(self, heads: Tensor, z: Tensor) -> Tensor:
        return gated_rms_norm(heads, z.flatten(1, 2), self.norm.weight, self.norm.eps, activation=self.norm.activation)

    def _four_parts(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        """The convolution's channels, z, b and a."""
        return *qkvz.tensor_split([len(self.conv1d.weight)], 1), *self.split_ba(ba)

    def _their_parts(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        if not self.gqa_interleaved_layout:
            return self._four_parts(qkvz, ba)
        q, k, v, z, b, a = self.fix_query_key_value_ordering(qkvz, ba)
        return torch.cat([each.flatten(1) for each in (q, k, v)], 1), z, b, a

    def _their_heads(self, qkvz: Tensor, ba: Tensor) -> Tensor:
        channels, z, b, a = self._their_parts(qkvz, ba)
        heads = qkvz.new_zeros(len(qkvz), self.num_v_heads // self.tp_size, self.head_v_dim)
        self._forward_core(channels, b, a, heads)
        return self.norm(heads, z.reshape(heads.shape))


def prepare() -> None:
    ours = QwenGatedDeltaNetAttention
    hooks.require_instance_attributes(_THEIRS, "_checkpoint_alignment")
    signatures.adapt_overrides("deltanet", ours, _THEIRS, _forward_core_fused_norm_packed=ours._core_with_vllm)
    signatures.watch_constructor(_THEIRS, _OPTIONS)


def take_over(policy: Policy) -> None:
    if _THEIRS.__name__ in custom_op.op_registry_oot:
        raise hooks.HookChangedError(f"another plugin has replaced {_THEIRS.__name__}")
    QwenGatedDeltaNetAttention.policy = policy
    _THEIRS.register_oot(QwenGatedDeltaNetAttention)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    if not isinstance(layer, QwenGatedDeltaNetAttention) or not layer.is_ours:
        return False
    report.leaves("deltanet", layer.why_not_prefill)
    return True
