"""Turns the inputs of a model's first forward into a prompt for the decoder."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.chunks import cuts_an_image, longest_image
from vllm_rocm._decode.embedding import PromptRows
from vllm_rocm._decode.prompt import Prompt
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.fused_model import MISMATCH, WINDOW_SPANS_PADDING, FusedModel


def first_inputs(model: Any, ids: Tensor, config: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """As in transformers' `_prefill`: a prompt as long as its mask includes the tokens that are cached already."""
    past = int(keywords["cache"].get_seq_length())
    mask = keywords.get("attention_mask")
    new = None
    if (embeddings := keywords.get("inputs_embeds")) is not None:
        new = embeddings.shape[1] - past
    elif ids.shape[1] == (getattr(config, "_mask_length", -1) if mask is None else mask.shape[1]):
        new = ids.shape[1] - past
    # transformers would copy the embeddings.
    rest = {name: value for name, value in keywords.items() if name != "inputs_embeds"}
    if embeddings is None:
        return model.prepare_inputs_for_generation(ids, next_sequence_length=new, is_first_iteration=True, **rest)
    stand_in = embeddings[..., :0]
    inputs = model.prepare_inputs_for_generation(
        ids, next_sequence_length=new, is_first_iteration=True, inputs_embeds=stand_in, **rest
    )
    return inputs | {"inputs_embeds": embeddings[:, embeddings.shape[1] - inputs["inputs_embeds"].shape[1] :]}


def prompt_of(fused: FusedModel, inputs: dict[str, Any], past: int, most_positions: int | None) -> Prompt:
    """Raises UnsupportedError for inputs that the decoder would not take as the model does."""
    embedder = _Embedder(fused, inputs, past)
    sequences, new = embedder.shape
    end = past + new
    visible = inputs.get("attention_mask")
    if visible is not None:
        if not isinstance(visible, Tensor) or visible.shape != (sequences, end):
            raise UnsupportedError(MISMATCH)
        visible = visible.to("cpu", torch.bool)
        _check_padding(fused, visible)
    images = _images_seeing_ahead(fused, inputs, visible, (sequences, end), past)
    return Prompt(end, visible, images, embedder.embed, inputs.get("input_ids"), most_positions)


def _images_seeing_ahead(
    fused: FusedModel, inputs: dict[str, Any], visible: Tensor | None, shape: tuple[int, int], past: int
) -> Tensor | None:
    rules = fused.family.images
    marks = None if rules.seeing_ahead is None else rules.seeing_ahead(fused.body.config, inputs)
    if marks is None:
        return None
    images = torch.nn.functional.pad(marks.cpu(), (0, shape[1] - marks.shape[1]))
    if images.shape != shape or (past and (images[:, past - 1] & images[:, past]).any()):
        raise UnsupportedError("the token types do not match the prompt, or it starts within an image")
    if visible is not None and cuts_an_image(visible, images, past):
        raise UnsupportedError("one sequence's padding starts within an image")
    if rules.see_beyond_windows and longest_image(images, past) > fused.least_window:
        raise UnsupportedError("an image has more tokens than a sliding window")
    return images


def _check_padding(fused: FusedModel, visible: Tensor) -> None:
    if not visible[:, -1].all():
        raise UnsupportedError("a prompt ends with padding")
    if not (visible[:, :-1] & ~visible[:, 1:]).any():
        return
    if fused.least_window < visible.shape[1]:
        raise UnsupportedError(WINDOW_SPANS_PADDING)
    mixers = (layer.mixer for layer in fused.decoder.layers)
    if any(isinstance(mixer, DeltaNet) and mixer.has_biases for mixer in mixers):
        raise UnsupportedError("a recurrent layer with biases meets padding within a sequence")


class _Modality(NamedTuple):
    is_feature: Tensor  # Which tokens stand for it.
    rows: Tensor  # The row of the features that each token would take.
    features: Tensor
    of_first_layers: list[Tensor]


class _Embedder:
    """Gives the embeddings of a few rows at a time, so that no copy of a long prompt's is made."""

    def __init__(self, fused: FusedModel, inputs: dict[str, Any], past: int) -> None:
        self._fused = fused
        self._past = past
        like = fused.decoder.like
        self._ids = inputs.get("input_ids")
        self._embeddings = inputs.get("inputs_embeds")
        given: Any = self._ids if self._embeddings is None else self._embeddings
        self.shape = given.shape[:2]
        is_as_wide = self._embeddings is None or (given.shape[2:], given.dtype) == (like.shape, like.dtype)
        if not given.numel() or not is_as_wide or given.device != like.device:
            raise UnsupportedError("the prompt is empty, or not of the model's width, dtype and device")
        if any(inputs.get(name) is not None for name in ("pixel_values", "pixel_values_videos")):
            raise UnsupportedError("the prompt's images have not been encoded")
        if inputs.get("input_features") is not None:
            raise UnsupportedError("the prompt has audio")
        if self._ids is None and any(layer.input_width for layer in fused.decoder.layers):
            raise UnsupportedError("the model's layers look up the prompt's tokens, and it was given as embeddings")
        self._positions = fused.rope_positions(inputs["position_ids"], *self.shape)
        encoded = (inputs.get("mm_encoder_outputs") or {}).items()
        self._features = [self._placed(name, output) for name, output in encoded if output is not None]

    def embed(self, sequences: Tensor, positions: Tensor) -> PromptRows:
        places = sequences, positions - self._past if self._past else positions
        x = self._text_rows(places)
        layer_inputs: dict[int, Tensor] = {}
        for modality in self._features:
            is_feature = modality.is_feature[places][:, None]
            rows = modality.rows[places]
            x = torch.where(is_feature, modality.features[rows].to(x.dtype), x)
            for index, features in enumerate(modality.of_first_layers):
                layer_inputs[index] = features[rows].to(x.dtype).where(is_feature, layer_inputs.get(index, 0))
        decoder = self._fused.decoder
        x = decoder.as_stream(x)
        if (per_layer := self._fused.embedder.per_layer) is not None and self._ids is not None:
            layer_inputs = decoder.by_layer(per_layer(self._ids[places], x))
        return PromptRows(x, self._angles(places), layer_inputs)

    def _text_rows(self, places: tuple[Tensor, Tensor]) -> Tensor:
        if self._embeddings is not None:
            return self._embeddings[places]
        assert self._ids is not None
        ids = self._ids[places]
        for modality in self._features:
            ids = ids.masked_fill(modality.is_feature[places], 0)  # An image's token may lie beyond the vocabulary.
        return self._fused.embedder.look_up(ids)

    def _angles(self, places: tuple[Tensor, Tensor]) -> list[Tensor]:
        rope_positions = self._positions[(..., *places)]
        if not self._fused.has_longrope:
            return [angles[0] for angles in self._fused.angles(rope_positions[..., None, :])]
        # The whole prompt's last position decides the frequencies.
        with_last = torch.cat([rope_positions, self._positions.flatten(-2).amax(-1, keepdim=True)], -1)
        return [angles[0, :-1] for angles in self._fused.angles(with_last[..., None, :])]

    def _placed(self, modality: str, output: Any) -> _Modality:
        token = getattr(self._fused.config, f"{modality}_token_id", None)
        if token is None:
            raise UnsupportedError(f"the model has no token for the modality {modality}")
        deeper = output.deepstack_features if self._fused.family.images.feed_first_layers else ()
        features, *of_first_layers = (
            _rows_of(each).to(self._positions.device) for each in (output.pooler_output, *deeper)
        )
        if self._embeddings is None:
            is_feature = self._ids == token
        else:
            embedding = self._fused.body.embed_tokens(torch.tensor(token, device=self._embeddings.device))
            is_feature = (self._embeddings == embedding).all(-1)
        if features.shape != (int(is_feature.sum()), len(self._fused.decoder.like)):
            raise UnsupportedError(f"the prompt's {modality} tokens do not match their features")
        rows = (is_feature.flatten().cumsum(0) - 1).clamp(min=0).view(is_feature.shape)
        return _Modality(is_feature, rows, features, of_first_layers)


def _rows_of(features: Tensor | Sequence[Tensor]) -> Tensor:
    return (features if isinstance(features, Tensor) else torch.cat(list(features))).flatten(0, -2)
