"""The paged KV cache: its checks, its layout as the planners see it, and the op that fills it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Decision, LayerCall, Op, register, to_torch
from vllm_rocm._ops.core.layers import AttentionLayer, Layer
from vllm_rocm._ops.core.layout import MAX_ALIGNMENT, alignment_of, row_alignment, with_adjacent_elements
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.dtypes import dtype_name, is_integer, random
from vllm_rocm._runtime.errors import ArgumentError, UnsupportedError
from vllm_rocm._runtime.trace import Route

BLOCK_SIZE = 16  # Of the caches in samples and layer calls. It is vLLM's default.

# All that a route depends on in two caches and their scales. Decisions are cached by it.
CacheSignature = tuple[torch.Size, torch.Size, torch.dtype, torch.dtype, tuple[int, ...], tuple[int, ...], int, bool]

_WRITE = Decision(Route("write_kv_cache", "any head size"))
_write_kv_cache = PRIVATE.write_kv_cache.default


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Stores token t of `k` and `v` at slot `slot_mapping[t]` of the caches.

    Args:
        k: `[tokens, KV heads, head size]`. It may be a view of a cache, and is read before anything is written.
        v: Like `k`, with the head size of `v_cache`.
        k_cache: `[blocks, block size, KV heads, head size]`. The kernel takes k's dtype or e4m3, which saturates.
        v_cache: Like `k_cache`, in memory of its own. Its head size may be smaller, and 0 for a latent cache.
        slot_mapping: `[tokens]` integers, each `block * block size + offset`. A slot outside the cache is skipped.
        k_scale: For an fp8 cache, which stores `k / k_scale`. A float, or a scalar on the device.
        v_scale: The same for `v`.

    Raises:
        ValueError: if a shape, dtype or device does not fit. It is a RuntimeError too.
        RuntimeError: if the caches overlap. Nothing has been written in either case.
    """
    WRITE_KV_CACHE(k, v, k_cache, v_cache, slot_mapping, scale_on_device(k_scale, k), scale_on_device(v_scale, k))


def check_tensor(
    op: str,
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    like: Tensor,
    *,
    integers: bool = False,
    floats: bool = False,
) -> None:
    """The tensor must have this shape, and be on the device of `like`."""
    if tensor.shape != shape:
        raise ArgumentError(f"{op}: {name} has shape {list(tensor.shape)}; expected {list(shape)}")
    if tensor.device != like.device:
        raise ArgumentError(f"{op}: {name} is on device {tensor.device}; expected {like.device}")
    if integers and not is_integer(tensor.dtype):
        raise ArgumentError(f"{op}: {name} has dtype {dtype_name(tensor.dtype)}; expected integers")
    if floats and not tensor.is_floating_point():
        raise ArgumentError(f"{op}: {name} has dtype {dtype_name(tensor.dtype)}; expected floats")


def check_caches(op: str, name: str, tokens: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    if tokens.dim() != 3:
        raise ArgumentError(f"{op}: {name} has shape {list(tokens.shape)}; expected [tokens, heads, head size]")
    if k_cache.dim() != 4 or k_cache.shape[3] != tokens.shape[2] or 0 in k_cache.shape[1:3]:
        expected = f"[blocks, block size, KV heads, {tokens.shape[2]}]"
        raise ArgumentError(f"{op}: k_cache has shape {list(k_cache.shape)}; expected {expected}")
    value_head = min(v_cache.shape[3], k_cache.shape[3]) if v_cache.dim() == 4 else k_cache.shape[3]
    for cache_name, cache, head in (("k_cache", k_cache, k_cache.shape[3]), ("v_cache", v_cache, value_head)):
        check_tensor(op, cache_name, cache, (*k_cache.shape[:3], head), tokens, floats=True)


def check_scales(op: str, k_cache: Tensor, v_cache: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> None:
    """The kernels take one number. torch also serves a scale for each head or channel."""
    for name, cache, scale in (("k_scale", k_cache, k_scale), ("v_scale", v_cache, v_scale)):
        if scale is None or cache.element_size() != 1 or scale.numel() == 1:
            continue
        token = (1, *cache.shape[2:])
        sizes = zip(reversed(scale.shape), reversed(token), strict=False)
        if scale.dim() > len(token) or any(size not in (1, wanted) for size, wanted in sizes):
            raise ArgumentError(
                f"{op}: {name} has shape {list(scale.shape)}; expected one number, or a shape that broadcasts to "
                f"{list(token[1:])}"
            )


def scale_on_device(scale: Tensor | float | None, like: Tensor) -> Tensor | None:
    if scale is None:
        return None
    if isinstance(scale, Tensor):
        # The fallback broadcasts it, so spare dimensions would end up in its result.
        return scale.reshape(()) if scale.dim() > 1 and scale.numel() == 1 else scale
    return like.new_full((), scale, dtype=torch.float32)


def kernel_scale(scale: Tensor | None, cache: Tensor) -> Tensor | None:
    """A 16-bit cache ignores its scale."""
    return scale.float() if scale is not None and cache.element_size() == 1 else None


def cache_signature(k_cache: Tensor, v_cache: Tensor, *scales: Tensor | None) -> CacheSignature:
    scalar_scales = all(scale is None or scale.numel() == 1 for scale in scales)
    offset = (k_cache.data_ptr() | v_cache.data_ptr()) % MAX_ALIGNMENT
    strides = k_cache.stride(), v_cache.stride()
    return k_cache.shape, v_cache.shape, k_cache.dtype, v_cache.dtype, *strides, offset, scalar_scales


def cache_layout(signature: CacheSignature, scale_bytes: int = 0) -> _plan.CacheLayout:
    """Raises UnsupportedError for caches that one layout and one scale each can't describe."""
    shape, v_shape, dtype, v_dtype, k_strides, v_strides, offset, scalar_scales = signature
    if len(k_strides) != 4 or len(v_strides) != 4:
        raise UnsupportedError("a cache does not have four dimensions")
    if dtype != v_dtype:
        raise UnsupportedError("the two caches have different dtypes")
    if dtype.itemsize == 1 and not scalar_scales:
        raise UnsupportedError("a cache's scale is not one number")
    blocks, block_size, kv_heads, head = shape
    alignment = min(alignment_of(offset, dtype.itemsize, *each) for each in ((shape, k_strides), (v_shape, v_strides)))
    steps = [strides[dim] for strides in (k_strides, v_strides) for dim in (0, 1) if shape[dim] > 1]
    heads = head - scale_bytes, v_shape[3] - scale_bytes
    return _plan.CacheLayout(dtype, blocks, block_size, kv_heads, *heads, alignment, max(steps, default=0))


def random_caches(
    keys: int, kv_heads: int, head: int, dtype: torch.dtype, device: str = "cpu", value_head: int = 0
) -> list[Tensor]:
    blocks = -(-keys // BLOCK_SIZE)
    return [
        random(blocks, BLOCK_SIZE, kv_heads, size, dtype=dtype, device=device) for size in (head, value_head or head)
    ]


def _as_stored(values: Tensor, cache: Tensor, scale: Tensor | None) -> Tensor:
    if cache.element_size() == 1:
        largest = torch.finfo(cache.dtype).max
        values = (values.float() / (1 if scale is None else scale)).clamp(-largest, largest)
    return values.to(cache.dtype)


@functools.lru_cache(maxsize=4096)
def _decide(dtype: torch.dtype, v_dtype: torch.dtype, tokens: int, caches: CacheSignature) -> Decision:
    if v_dtype != dtype:
        return to_torch("k and v have different dtypes")
    reason = _plan.write_cache_unsupported(_plan.WriteCacheProblem(dtype, cache_layout(caches), tokens, True))
    return to_torch(reason) if reason else _WRITE


class WriteKvCache(Op):
    name = "write_kv_cache"
    category = "attention"
    mutates = ("k_cache", "v_cache")
    raw_ops = (RawOp("write_kv_cache"),)

    def reference(
        self,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        k_scale: Tensor | None,
        v_scale: Tensor | None,
    ) -> None:
        blocks, block_size = k_cache.shape[:2]
        slots = slots.long()
        inside = (slots >= 0) & (slots < blocks * block_size)
        places = slots[inside] // block_size, slots[inside] % block_size
        # Both are converted first, so that an error leaves the caches as they were.
        stored_k = _as_stored(k[inside], k_cache, k_scale)
        stored_v = _as_stored(v[inside], v_cache, v_scale)
        k_cache[places] = stored_k
        v_cache[places] = stored_v

    def route(
        self, card: Card, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *scales: Tensor | None
    ) -> Decision:
        return _decide(k.dtype, v.dtype, slots.numel(), cache_signature(k_cache, v_cache, *scales))

    def validate(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *scales: Any) -> None:
        name = self.name
        check_caches(name, "k", k, k_cache, v_cache)
        check_scales(name, k_cache, v_cache, *scales)
        if k.shape[1] != k_cache.shape[2]:
            raise ArgumentError(f"{name}: k has shape {list(k.shape)}; expected the caches' {k_cache.shape[2]} heads")
        check_tensor(name, "v", v, (*k.shape[:2], v_cache.shape[3]), k)
        check_tensor(name, "slot_mapping", slots, k.shape[:1], k, integers=True)
        if torch.is_grad_enabled() and any(cache.is_leaf and cache.requires_grad for cache in (k_cache, v_cache)):
            raise ArgumentError(f"{name}: a cache is a leaf that requires grad, and would be changed in place")

    def launch(
        self,
        decision: Decision,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        k_scale: Tensor | None,
        v_scale: Tensor | None,
    ) -> None:
        if slots.dtype not in (torch.int64, torch.int32) and is_integer(slots.dtype):
            slots = slots.long()
        scales = kernel_scale(k_scale, k_cache), kernel_scale(v_scale, v_cache)
        _write_kv_cache(
            with_adjacent_elements(k), with_adjacent_elements(v), k_cache, v_cache, slots.contiguous(), *scales
        )

    def planned_launches(
        self, card: Card, decision: Decision, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *_: object
    ) -> list[_plan.PlannedLaunch]:
        aligned = all(row_alignment(with_adjacent_elements(t)) == MAX_ALIGNMENT for t in (k, v))
        layout = cache_layout(cache_signature(k_cache, v_cache))
        return _plan.write_cache_launches(_plan.WriteCacheProblem(k.dtype, layout, len(k), aligned))

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        cases = (64, 64, dtype), (20, 20, dtype), (192, 128, torch.float8_e4m3fn), (64, 64, torch.float8_e4m3fnuz)
        for head, value_head, cache_dtype in cases:
            k, v = (random(40, 2, size, dtype=dtype) for size in (head, value_head))
            slots = torch.randperm(50)[:40] - 1
            yield k, v, *random_caches(48, 2, head, cache_dtype, "cpu", value_head), slots, torch.tensor(0.5), None

    def layer_call(self, layer: Layer, tokens: int, dtype: torch.dtype, device: str) -> LayerCall | None:
        if not isinstance(layer, AttentionLayer) or layer.is_latent:
            return None
        caches = random_caches(max(tokens, layer.context), layer.kv_heads, layer.head, dtype, device, layer.value_head)
        k, v = (random(tokens, *cache.shape[2:], dtype=dtype, device=device) for cache in caches)
        return LayerCall("KV cache write", (k, v, *caches, torch.arange(tokens).to(device), None, None))


WRITE_KV_CACHE = register(WriteKvCache())
