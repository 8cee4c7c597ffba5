"""A transformers model as the fused decoder sees it: its blocks, and its RoPE angles."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._decode.blocks.attention import LatentAttention
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.drafts.costs import Costs
from vllm_rocm._decode.forward import Decoder, tensors_in
from vllm_rocm._decode.layers.hyper import HyperLayer
from vllm_rocm._decode.workspace import Workspace
from vllm_rocm._ops.core.eligibility import card_for, is_plain
from vllm_rocm._runtime import tuning
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.cache.adoption import Adoption
from vllm_rocm._transformers.generate.customisation import why_customised
from vllm_rocm._transformers.generate.describe.mlp import require_expert_kernels
from vllm_rocm._transformers.generate.describe.model import Family, describe
from vllm_rocm._transformers.generate.embedders import embedder_of
from vllm_rocm._transformers.generate.families import FAMILIES
from vllm_rocm._transformers.generate.snapshot import Snapshot
from vllm_rocm._transformers.layers.embeddings import rows_like
from vllm_rocm._transformers.layers.host_tables import host_parameters
from vllm_rocm._weights.quantized import as_packed

MISMATCH = "the attention mask or the positions do not match the cache"
WINDOW_SPANS_PADDING = "a sliding window spans padding within a sequence"  # Our tables leave padding out of it.


@tuning.cached_until_changed
def _tuning_version() -> object:
    return object()


def checked_decoder(model: Any, family: Family) -> Decoder:
    """Raises UnsupportedError for all that does not depend on the model's device."""
    if reason := why_customised(model, family):
        raise UnsupportedError(reason)
    body = model.get_submodule(family.body)
    if not isinstance(body.embed_tokens, nn.Embedding):
        raise UnsupportedError(f"the embedding is a {type(body.embed_tokens).__name__}")
    on_the_host = host_parameters(body)
    named = (each for part in (body, model.lm_head) for each in part.named_parameters())
    parameters = [(name, parameter) for name, parameter in named if id(parameter) not in on_the_host]
    for name, parameter in parameters:
        if not is_plain(parameter):
            raise UnsupportedError(f"{name} is a {type(parameter).__name__}, which is not a plain tensor")
    wide = ".mlp.gate.", ".router.", ".A_log", ".dt_bias"  # Their kernels take float32 too.
    narrow = (
        each for name, each in parameters if each.dtype != torch.float32 or not any(part in name for part in wide)
    )
    dtype = rows_like(body.embed_tokens).dtype
    if dtype not in HALVES or any(each.dtype != dtype for each in narrow):
        raise UnsupportedError("the model's weights are not all float16 or all bfloat16")
    decoder = describe(model, family)
    if any("dynamic" in parameters["rope_type"] for parameters in _rope_parameters(body, family)):
        raise UnsupportedError("the model's RoPE is dynamic")
    widths = _angle_widths(body, family)
    if not all(layer.mixer.can_rotate(widths) for layer in decoder.layers if not isinstance(layer.mixer, DeltaNet)):
        raise UnsupportedError("the model's RoPE turns no part of a head, or more than the decoder's takes")
    return decoder


def _angles(body: Any, family: Family, positions: Tensor) -> list[Tensor]:
    in_fp32 = torch.empty(0, dtype=torch.float32, device=positions.device)
    angles = []
    for layer_type in family.rope.layer_types(body.config):
        cosines, sines = body.rotary_emb(in_fp32, positions, *([layer_type] if layer_type else []))
        pairs = cosines.shape[-1] // (2 if family.rope.repeats_angles else 1)
        angles.append(torch.cat([cosines[..., :pairs], sines[..., :pairs]], -1))
    extra = family.rope.extra
    extras = None if extra is None else extra(body.config, positions)
    return angles if extras is None else [*angles, extras]


def _angle_widths(body: Any, family: Family) -> list[int]:
    """Only its result shows how much of a head the model's module turns."""
    shape = (3, 1, 1) if family.rope.has_three_axes else (1, 1)
    positions = torch.zeros(shape, dtype=torch.long, device=rows_like(body.embed_tokens).device)
    return [angles.shape[-1] for angles in _angles(body, family, positions)]


def _rope_parameters(body: Any, family: Family) -> list[dict[str, Any]]:
    parameters = body.rotary_emb.config.rope_parameters
    return [parameters[layer_type] if layer_type else parameters for layer_type in family.rope.layer_types(body.config)]


class FusedModel:
    """A model that the fused decoder can stand in for. Otherwise making one raises UnsupportedError.

    The model keeps it from call to call, so it has no reference to the model itself.
    """

    def __init__(self, model: Any) -> None:
        self.config = model.config
        family = FAMILIES.get(model.config.model_type)
        if family is None:
            raise UnsupportedError("the model's model_type has been changed")
        self.family = family
        self.decoder = checked_decoder(model, family)
        self.body = model.get_submodule(family.body)
        self.layer_types = family.rope.layer_types(self.body.config)
        embeddings = rows_like(self.body.embed_tokens)
        self.has_longrope = any(
            parameters["rope_type"] == "longrope" for parameters in _rope_parameters(self.body, self.family)
        )
        self.least_window = min(layer.mixer.window or math.inf for layer in self.decoder.layers)
        self.card = card_for([embeddings, *tensors_in(self.decoder)])
        require_expert_kernels(self.decoder, self.card)
        self._tuning = _tuning_version()
        self._angle_widths = _angle_widths(self.body, family)
        self.embedder = embedder_of(self.body, self.config, family, self.decoder)
        self.workspace = Workspace(self.decoder)
        self.mtp: tuple[nn.Module, Workspace] | None = None  # From the first call that drafts with that layer.
        self._snapshot = Snapshot(model, list(self._copied_tensors()), self.body.rotary_emb)

    @functools.cached_property
    def costs(self) -> Costs:
        return Costs(self.decoder)

    def is_current(self, model: Any, *, is_new_call: bool) -> bool:
        """Whether inspecting the model again would give the same decoder, and that the same launches."""
        if is_new_call and not self._snapshot.sees_every_write:
            return False
        if not self._snapshot.is_current(model) or self._tuning is not _tuning_version():
            return False
        return not is_new_call or card_for([self.decoder.like]) is self.card

    def adoption(self, cache: Any, sequences: int, *, is_int8: bool, decoder: Decoder | None = None) -> Adoption:
        """For its own decoder, or for another that takes its angles."""
        return Adoption(decoder or self.decoder, cache, sequences, self._angle_widths[0], is_int8=is_int8)

    def rope_positions(self, positions: Tensor, sequences: int, tokens: int) -> Tensor:
        """As `[sequences, tokens]`, or with three axes in front. A fourth before those counts the text's tokens."""
        axes: tuple[int, ...] = ()
        if self.family.rope.has_three_axes and positions.dim() in (2, 3):
            positions = positions.reshape(-1, *positions.shape[-2:])[-3:]
            axes = (3,)
        shape = *axes, sequences, tokens
        fits = positions.dim() == len(shape) and all(
            size in (1, full) for size, full in zip(positions.shape, shape, strict=True)
        )
        if not fits:
            raise UnsupportedError(MISMATCH)
        return positions.to(self.workspace.device).expand(shape)

    def angles(self, positions: Tensor) -> list[Tensor]:
        """The model's own module computes them, so any static scaling holds."""
        return _angles(self.body, self.family, positions)

    def text_angles(self, positions: Tensor) -> list[Tensor]:
        """For `[sequences, tokens]` positions, which are the same on every axis."""
        return self.angles(self.rope_positions(positions, *positions.shape))

    def stops_ahead(self, length: int, visible: Tensor | None, rope_start: Tensor) -> Iterator[tuple[int, str]]:
        """How many steps away each point is that a run can't pass, and why. `visible` includes the coming token."""
        if self.least_window < math.inf and visible is not None and (visible[:, :-1] & ~visible[:, 1:]).any():
            yield max(int(self.least_window) - length, 0), WINDOW_SPANS_PADDING
        reason = "the model changes its RoPE at this length"
        # Phi-3 computes its whole cache again at this length.
        if (recomputes_at := getattr(self.body.config, "original_max_position_embeddings", None) or -1) >= length:
            yield recomputes_at - length, reason
        for parameters in _rope_parameters(self.body, self.family):
            if parameters["rope_type"] == "longrope":
                ahead = parameters["original_max_position_embeddings"] - int(rope_start.max())
                if ahead >= 0:
                    yield ahead, reason

    def _copied_tensors(self) -> Iterator[Tensor]:
        """The tensors of which the decoder holds copies in another form."""
        for layer, module in zip(self.decoder.layers, self.body.layers, strict=False):
            if isinstance(layer.mixer, LatentAttention):
                yield from tensors_in(as_packed(module.self_attn.kv_b_proj.weight))
            if not isinstance(layer, HyperLayer):
                continue
            for connection in (module.attn_hyper_connection, module.mlp_hyper_connection):
                if not (weight := as_packed(connection.block_inject_weight.weight)).is_dense:
                    yield from tensors_in(weight)
            if layer.ngrams:
                yield from module.ple.ple_embedding.buffers(recurse=False)
