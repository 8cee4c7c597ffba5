"""A transformers model as the fused decoder sees it: its blocks, and its RoPE angles."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._decode.blocks.attention import LatentAttention
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.workspace import leaves_of
from vllm_rocm._ops.core.eligibility import card_for, is_plain
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.customisation import why_customised
from vllm_rocm._transformers.generate.describe.model import describe
from vllm_rocm._transformers.generate.families import FAMILIES


class FusedModel:
    """A model that the fused decoder can stand in for. Otherwise making one raises UnsupportedError."""

    def __init__(self, model: Any) -> None:
        self.model = model
        family = FAMILIES.get(model.config.model_type)
        if family is None:
            raise UnsupportedError("the model's model_type has been changed")
        if reason := why_customised(model, family):
            raise UnsupportedError(reason)
        self._rope = family.rope
        self.body = model.get_submodule(family.body)
        if not isinstance(self.body.embed_tokens, nn.Embedding):
            raise UnsupportedError(f"the embedding is a {type(self.body.embed_tokens).__name__}")
        embeddings = self.body.embed_tokens.weight
        parameters = [named for part in (self.body, model.lm_head) for named in part.named_parameters()]
        for name, parameter in parameters:
            if not is_plain(parameter):
                raise UnsupportedError(f"{name} is a {type(parameter).__name__}, which is not a plain tensor")
        wide = ".mlp.gate.", ".mlp.router.", ".A_log", ".dt_bias"  # Their kernels take float32 too.
        dtypes = {
            each.dtype
            for name, each in parameters
            if each.dtype != torch.float32 or not any(part in name for part in wide)
        }
        if len(dtypes) > 1 or embeddings.dtype not in HALVES:
            raise UnsupportedError("the model's weights are not all float16 or all bfloat16")
        self.decoder = describe(model, family)
        self.layer_types = family.rope.layer_types(self.body.config)
        if any("dynamic" in parameters["rope_type"] for parameters in self._rope_parameters()):
            raise UnsupportedError("the model's RoPE is dynamic")
        card_for([embeddings, *(leaf for leaf in leaves_of(self.decoder) if isinstance(leaf, Tensor))])

    def tensors_read_ahead(self) -> Iterator[Tensor]:
        """RoPE's angles and latent attention's absorbed weights are computed from these before the steps."""
        yield from self.body.rotary_emb.buffers()
        for layer in self.decoder.layers:
            if isinstance(layer.mixer, LatentAttention):
                yield from (leaf for leaf in layer.mixer.expand_kv.weight if isinstance(leaf, Tensor))

    def rope_start(self, positions: Tensor) -> Tensor:
        """The coming token's. With three axes, a fourth in front of them counts the text's tokens."""
        if self._rope.has_three_axes:
            return positions.reshape(-1, *positions.shape[-2:])[-3:, :, -1:].expand(3, -1, -1)
        if positions.dim() != 2:
            raise UnsupportedError("the attention mask or the positions do not match the cache")
        return positions[:, -1:]

    def angles(self, positions: Tensor) -> list[Tensor]:
        """The model's own module computes them, so any static scaling holds."""
        in_fp32 = torch.empty(0, dtype=torch.float32, device=positions.device)
        angles = []
        for layer_type in self.layer_types:
            cosines, sines = self.body.rotary_emb(in_fp32, positions, *([layer_type] if layer_type else []))
            pairs = cosines.shape[-1] // (2 if self._rope.repeats_angles else 1)
            angles.append(torch.cat([cosines[..., :pairs], sines[..., :pairs]], -1))
        return angles

    def require_rotation(self, rope_start: Tensor) -> None:
        """Only its result shows how much of a head the model's module turns."""
        widths = [angles.shape[-1] for angles in self.angles(rope_start)]
        mixers = (layer.mixer for layer in self.decoder.layers if not isinstance(layer.mixer, DeltaNet))
        if not all(mixer.can_rotate(widths) for mixer in mixers):
            raise UnsupportedError("the model's RoPE turns no part of a head, or more than the decoder's takes")

    def stops_ahead(self, visible: Tensor, rope_start: Tensor) -> Iterator[tuple[int, str]]:
        """How many steps away each point is that a run can't pass, and why. `visible` includes the coming token."""
        length = visible.shape[1] - 1
        windows = [layer.mixer.window for layer in self.decoder.layers if layer.mixer.window]
        # transformers counts padding as part of a window, and our tables leave it out.
        if windows and (visible[:, :-1] & ~visible[:, 1:]).any():
            yield max(min(windows) - length, 0), "a sliding window spans padding within a sequence"
        reason = "the model changes its RoPE at this length"
        # Phi-3 computes its whole cache again at this length.
        if (recomputes_at := getattr(self.body.config, "original_max_position_embeddings", None) or -1) >= length:
            yield recomputes_at - length, reason
        for parameters in self._rope_parameters():
            if parameters["rope_type"] == "longrope":
                ahead = parameters["original_max_position_embeddings"] - int(rope_start.max())
                if ahead >= 0:
                    yield ahead, reason

    def _rope_parameters(self) -> list[dict[str, Any]]:
        parameters = self.body.rotary_emb.config.rope_parameters
        return [parameters[layer_type] if layer_type else parameters for layer_type in self.layer_types]
