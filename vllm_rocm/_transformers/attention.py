"""transformers' attention layers. Each call is ours from its start, or the original class's from its start."""

import copy
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._ops.attention import HEAD_SIZES
from vllm_rocm._ops.eligibility import card_for, needs_gradient
from vllm_rocm._runtime.dtypes import HALVES
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import TORCH, Route, record
from vllm_rocm._transformers.masks import Pages, attend, pages_for

_CLASSES = re.compile(
    r"transformers\.models\.\w+\.modeling_\w+\.(Llama|Mistral|Ministral|Mixtral|Qwen[23](Moe)?|Gemma[23]?)Attention"
)
_CACHE_KEYWORDS = ("past_key_values", "cache")  # The name depends on the release.
_HARMLESS_KEYWORDS = (
    *_CACHE_KEYWORDS,
    "cache_position",
    "logits_to_keep",
    "num_items_in_batch",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
)


class _Pass:
    """What the layers share during one forward pass. Kept any longer, it would be stale in a captured graph."""

    def __init__(self, unmasked: bool) -> None:
        self.unmasked = unmasked  # The caller gave no mask, so a layer's is transformers' own causal one.
        self.pages: list[tuple[Tensor | None, tuple[int, ...], Pages | str]] = []
        self.rotations: list[tuple[Tensor, Tensor, Tensor]] = []

    def pages_of(self, mask: Tensor | None, x: Tensor, heads: int, keys: int) -> Pages | str:
        sizes = x.shape[0], x.shape[1], heads, keys, x.device.index or 0
        for known_mask, known_sizes, pages in self.pages:
            if known_mask is mask and known_sizes == sizes:
                return pages
        pages = pages_for(mask, self.unmasked, x, heads, keys)
        self.pages.append((mask, sizes, pages))
        return pages

    def rotation(self, rotate: Callable[..., Any], cos: Tensor, sin: Tensor) -> Tensor:
        """One position's rotary embedding as a matrix: a product is one launch, where the formula takes five."""
        for known_cos, known_sin, matrix in self.rotations:
            if known_cos is cos and known_sin is sin:
                return matrix
        identity = torch.eye(cos.shape[-1], dtype=cos.dtype, device=cos.device)[None, None]
        matrix = rotate(identity, identity[:, :, :0], cos, sin)[0][:, 0]
        self.rotations.append((cos, sin, matrix))
        return matrix


def _begin_pass(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {**kwargs, "vllm_rocm_pass": _Pass(len(args) < 2 and kwargs.get("attention_mask") is None)}


class _Attention(nn.Module):
    """Goes before the original class, whose name and attributes the layer keeps."""

    config: Any
    head_dim: int
    layer_idx: int
    scaling: float
    attention_dropout: float
    o_proj: nn.Module
    _original: type[nn.Module]
    _rotate: Callable[..., Any]

    def forward(self, *args: Any, vllm_rocm_pass: _Pass | None = None, **kwargs: Any) -> Any:
        shared = vllm_rocm_pass or _Pass(False)
        options = dict(kwargs)
        x = args[0] if args else options.pop("hidden_states", None)
        angles = options.pop("position_embeddings", None)
        mask = options.pop("attention_mask", None)
        cache = options.get("past_key_values") if options.get("cache") is None else options["cache"]
        if len(args) > 1 or x is None or angles is None:
            reason: str | None = "the attention layer was not called as its model calls it"
        else:
            reason = self._why_stock(x, angles[0], mask, cache, options) or self._why_no_pages(shared, x, mask, cache)
        if reason:
            if not torch.compiler.is_compiling():
                record(Route(TORCH, reason))
            return self._original.forward(self, *args, **kwargs)

        assert x is not None
        q, k, v = _project(self, x)
        if x.shape[1] == 1 and not torch.compiler.is_compiling():
            matrix = shared.rotation(self._rotate, *angles).expand(len(x), -1, -1)
            q, k = (torch.bmm(t[:, :, 0], matrix)[:, :, None] for t in (q, k))
        else:
            q, k = self._rotate(q, k, *angles)
        if cache is not None:
            k, v = _append(cache, self.layer_idx, k, v)
        # Asked again, since a sharded layer has fewer heads than its config says.
        if isinstance(pages := shared.pages_of(mask, x, k.shape[1], k.shape[2]), str):
            raise RuntimeError(f"the cache gave {k.shape[2]} keys, which is not what it had announced: {pages}")
        return self.o_proj(attend(q, k, v, pages, self.scaling, _softcap(self)).view(*x.shape[:2], -1)), None

    def _why_stock(self, x: Tensor, cos: Tensor, mask: Any, cache: Any, options: dict[str, Any]) -> str | None:
        implementation = self.config._attn_implementation
        if implementation not in ("sdpa", "eager"):
            return f"the model's attention is {implementation}, not sdpa or eager"
        if implementation == "sdpa" and _softcap(self) is not None:
            return "transformers' sdpa attention has no softcap; load the model with attn_implementation='eager'"
        if self.head_dim not in HEAD_SIZES:
            return f"the head size is {self.head_dim}, not 64, 128 or 256"
        if x.dtype not in HALVES or cos.dtype != x.dtype or torch._C._is_any_autocast_enabled():
            return "attention takes float16 or bfloat16, without autocast"
        if x.dim() != 3 or not x.numel():
            return "the hidden states are empty, or not [batch, tokens, features]"
        if self.training and self.attention_dropout:
            return "attention dropout is on"
        if options.get("output_attentions", self.config.output_attentions):
            return "the attention weights are asked for"
        for name, value in options.items():
            if value is not None and name not in _HARMLESS_KEYWORDS:
                return f"the attention layer was given {name}"
        if mask is None and x.shape[1] > 1 and (implementation == "eager" or not self.is_causal):
            return "the attention is not causal"
        if mask is not None and (type(mask) is not Tensor or (implementation == "eager" and mask.dtype == torch.bool)):
            return "the mask is not of a kind that transformers makes"
        if cache is not None and not (_is_stock(cache, "DynamicCache") or _is_stock(cache, "StaticCache")):
            return f"the cache is a {type(cache).__name__}"
        if torch.is_grad_enabled() and needs_gradient(x, cos, mask, *self.parameters(), *_held(cache, self.layer_idx)):
            return "autograd needs a gradient"
        if not torch.compiler.is_compiling():
            try:
                card_for((x,))
            except UnsupportedError as error:
                return str(error)
        return None

    def _why_no_pages(self, shared: _Pass, x: Tensor, mask: Tensor | None, cache: Any) -> str | None:
        keys = x.shape[1] if cache is None else cache.get_mask_sizes(x.shape[1], self.layer_idx)[0]
        pages = shared.pages_of(mask, x, self.config.num_key_value_heads, keys)
        return pages if isinstance(pages, str) else None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._original,), self.__dict__


def _project(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = *x.shape[:2], -1, layer.head_dim
    q = layer.q_proj(x).view(shape)
    k = layer.k_proj(x).view(shape)
    v = layer.v_proj(x).view(shape)
    if "q_norm" in layer._modules:
        q = layer.q_norm(q)
        k = layer.k_norm(k)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _softcap(layer: nn.Module) -> float | None:
    return layer.attn_logit_softcapping if layer._caps_scores else None  # type: ignore[return-value]


def _is_stock(value: object, name: str) -> bool:
    return type(value) is getattr(sys.modules["transformers.cache_utils"], name)


def _held(cache: Any, index: int) -> tuple[Tensor | None, ...]:
    if cache is None or index >= len(cache.layers):
        return ()
    return cache.layers[index].keys, cache.layers[index].values


def _append(cache: Any, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """`cache.update`, without the two launches that a static layer spends on the position of a single token."""
    if k.shape[2] == 1 and _is_stock(cache, "StaticCache") and not cache.offloading:
        layer = cache.layers[index]
        length = getattr(layer, "cumulative_length", None)
        if _is_stock(layer, "StaticLayer") and layer.is_initialized and isinstance(length, Tensor):
            layer.keys.index_copy_(2, length.view(1), k)
            layer.values.index_copy_(2, length.view(1), v)
            length.add_(1)
            return layer.keys, layer.values
    return cache.update(k, v, index)


def swap_attention(model: nn.Module) -> None:
    for module in model.modules():
        kind: type = type(module)
        if _CLASSES.fullmatch(f"{kind.__module__}.{kind.__name__}") and (caps := _probe(module)) is not None:
            module.__class__ = _swapped(kind)
            module._caps_scores = caps  # type: ignore[assignment]
    for module in model.modules():
        layers = module._modules.get("layers")
        if (
            type(module).__module__.startswith("transformers.models.")
            and isinstance(layers, nn.ModuleList)
            and any(isinstance(getattr(layer, "self_attn", None), _Attention) for layer in layers)
            and _begin_pass not in module._forward_pre_hooks.values()
        ):
            module.register_forward_pre_hook(_begin_pass, with_kwargs=True)


@functools.cache
def _swapped(original: type) -> Any:
    rotate = staticmethod(sys.modules[original.__module__].apply_rotary_pos_emb)
    members = {"_original": original, "_rotate": rotate, "__module__": __name__}
    return type(original.__name__, (_Attention, original), members)


def _blank(original: type) -> Any:
    return object.__new__(_swapped(original))


def _probe(module: Any) -> bool | None:
    """Whether the layer applies its softcap, which some only store. None if it computes something else than we do."""

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator, dtype=torch.float32, device="cpu")

    kind: type = type(module)
    generator = torch.Generator().manual_seed(0)
    probe = copy.copy(module)
    try:
        size = module.head_dim
        group = module.num_key_value_groups
        cap = getattr(module, "attn_logit_softcapping", None)
        widths = {"q_proj": 2 * group * size, "k_proj": 2 * size, "v_proj": 2 * size}
        stand_ins = {name: functools.partial(torch.matmul, other=random(4, width)) for name, width in widths.items()}
        norms = {"q_norm": torch.asinh, "k_norm": torch.atan}
        probe.__dict__.update(stand_ins, **norms, o_proj=torch.neg, training=False, config=copy.copy(module.config))
        probe.config._attn_implementation = "eager"
        if cap is not None:
            probe.attn_logit_softcapping = 0.5  # Low enough to show.
        x = random(1, 3, 4)
        angles = (random(1, 3, size), random(1, 3, size))
        mask = random(1, 1, 3, 3)
        theirs = type(module).forward(probe, hidden_states=x, position_embeddings=angles, attention_mask=mask)[0]
        q, k, v = _project(probe, x)
        q, k = _swapped(kind)._rotate(q, k, *angles)
        scores = q @ k.repeat_interleave(group, 1).mT * module.scaling
        for caps, capped in ((False, scores), (True, 0.5 * torch.tanh(scores / 0.5))):
            ours = -((capped + mask).softmax(-1) @ v.repeat_interleave(group, 1)).transpose(1, 2).flatten(2)
            if torch.allclose(theirs, ours, 1e-3, 1e-3):
                return caps
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return None
