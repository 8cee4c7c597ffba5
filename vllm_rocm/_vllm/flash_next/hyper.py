"""The hyper-connections, each of which also adds the block before it to the residual streams."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.models.qwen4_exp.amd.hyperconnection import GatedResidual

from vllm_rocm._decode.blocks.hyper_connection import HyperConnection, StreamNorm, Streams
from vllm_rocm._ops.gemm.fused_linear import Linear
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import self_check, signatures
from vllm_rocm._vllm.flash_next.subclasses import convert_when_built, require_an_eager_model
from vllm_rocm._vllm.policy import Policy
from vllm_rocm._weights.packed import dense

_CONFIG_FIELDS = "hc_count hidden_size params_dtype mtp_hc hc_lowrank rms_norm_eps hc_per_branch_norm"

Mixed = tuple[Tensor, Tensor, Tensor | None]


class OurGatedResidual(GatedResidual):
    def mix(self, hidden_states: Tensor) -> Mixed:
        return self._mixed(Streams(self.hc_count, hidden_states))

    def combine_and_mix(self, hidden_states: Tensor, prev_block_output: Tensor, prev_injection: Tensor) -> Mixed:
        return self._mixed(Streams(self.hc_count, hidden_states, prev_block_output, prev_injection))

    def combine(self, hidden_states: Tensor, block_output: Tensor, injection: Tensor) -> Tensor:
        return Streams(self.hc_count, hidden_states, block_output, injection).injected()

    def _mixed(self, streams: Streams) -> Mixed:
        block_input, streams = self._connection()(streams)
        return streams.injected(), block_input, streams.logits

    def _connection(self) -> HyperConnection:
        """It is read at each call, because vLLM may move or replace a parameter."""
        norm = StreamNorm(self.hc_norm.weight.data, self.config.rms_norm_eps, 1.0, self.hc_count)
        up = Linear(dense(self.input_mix_weight_up.weight.data))
        if not self.use_combine:
            return HyperConnection.of(norm, Linear(dense(self.input_mix_weight_down.weight.data)), up, None)
        merged = self.input_mix_weight_down_block_inject.weight.data
        down, inject, _ = merged.split([self.hc_lowrank, self.hc_count, self.pad_size])
        return HyperConnection.of(norm, Linear(dense(down)), up, Linear(dense(inject)))


def _why_not(policy: Policy, layer: Any) -> str | None:
    if option := signatures.new_field(layer.config, _CONFIG_FIELDS):
        return option
    if layer.hc_two_stage_max_tokens and not policy.prefers_ours:
        return "AITER is on"
    if not layer.config.hc_per_branch_norm:
        return "one norm covers all the streams"
    try:
        OurGatedResidual._connection(layer)
    except UnsupportedError as error:
        return str(error)
    return self_check.why_not("hyper", layer.config.params_dtype, layer.hc_count)


def prepare() -> None:
    require_an_eager_model()
    signatures.adapt_overrides("hyper", OurGatedResidual, GatedResidual)
    signatures.watch_constructor(GatedResidual, "config use_combine prefix")


def take_over(policy: Policy) -> None:
    convert_when_built("hyper", GatedResidual, OurGatedResidual, functools.partial(_why_not, policy))


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return isinstance(layer, OurGatedResidual)
