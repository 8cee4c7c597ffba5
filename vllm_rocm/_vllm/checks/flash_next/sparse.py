"""vLLM's sparse attention layer, with its own caches and metadata, against whole sequences in torch.

Rounding may swap two blocks whose scores nearly tie. So a choice is judged by its scores, and attention is then
judged over the blocks that were chosen.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from vllm.models.qwen4_exp.amd.model import Qwen4ExpQSAAttention

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.batches import SEQUENCES, batch_of, builder_with_cache
from vllm_rocm._vllm.checks.sandbox import Sandbox, sandbox

# Each sequence's new tokens: prompts, plain decoding, and drafts. The longest is on both sides of the budget.
STEPS = ((1, 2, 19), (1, 1, 1), (2, 2, 2))
LENGTH = sum(step[-1] for step in STEPS)
HIDDEN = 64
_HEADS = 2
_INDEX_HEADS = 4
_INDEX_HEAD = 128
_ROTATED = 64
_THETA = 100.0
_BLOCK = 4
_CHOSEN = 2


def build(box: Sandbox, head: int, **rope: Any) -> Any:
    rope |= {"rope_type": "default", "rope_theta": _THETA, "partial_rotary_factor": _ROTATED / head}
    settings = transformers.Qwen4ExpTextConfig(
        hidden_size=HIDDEN,
        num_attention_heads=_HEADS,
        num_key_value_heads=1,
        head_dim=head,
        max_position_embeddings=LENGTH,
        rope_parameters=rope,
        indexer_n_heads=_INDEX_HEADS,
        indexer_kv_heads=1,
        indexer_head_dim=_INDEX_HEAD,
        indexer_budget=_CHOSEN * _BLOCK,
        indexer_compress_ratio=_BLOCK,
    )
    options = {"vllm_config": box.config, "config": settings, "layer_id": 0, "prefix": "check.layers.0.self_attn"}
    layer = box.build(Qwen4ExpQSAAttention, **options)
    for name, parameter in layer.named_parameters():
        # Norms that halve q and k keep their rounding from growing in the softmax.
        parameter.copy_(box.random(*parameter.shape) / 8 - 0.5 * ("norm" in name))
    return layer


def stepped(box: Sandbox, layer: Any, x: Tensor) -> Iterator[tuple[Sequence[int], tuple[Tensor, Tensor], Tensor]]:
    """Yields each step, the sequences and positions of its tokens, and the layer's result."""
    raw_keys, block_keys = layer.indexer.raw_key_cache, layer.indexer.compressed_key_cache
    caches = {layer.layer_name: layer, raw_keys.prefix: raw_keys, block_keys.prefix: block_keys}
    page = box.config.cache_config.block_size
    pages = SEQUENCES * -(-LENGTH // page)
    # Each cache has a table of its own, and page 0 is padding.
    tables = {name: (1 + torch.randperm(pages, dtype=torch.int32)).view(SEQUENCES, -1) for name in caches}
    builders = {
        name: builder_with_cache(box, cache, cache.get_kv_cache_config(box.config).spec, pages)
        for name, cache in caches.items()
    }
    lengths = torch.zeros(SEQUENCES, dtype=torch.int32)
    for step in STEPS:
        counts = torch.tensor(step, dtype=torch.int32)
        sequences = torch.repeat_interleave(counts)
        positions = torch.cat([length + torch.arange(count) for length, count in zip(lengths, step, strict=True)])
        batches = {}
        for name, table in tables.items():
            slots = table[sequences, positions // page] * page + positions % page
            batches[name] = builders[name].build(0, batch_of(step, lengths, table, slots, box.device))
        # A graph pads the batch with a token.
        tokens = F.pad(x[sequences, positions], (0, 0, 0, 1))
        with box.step(batches):
            got = layer(F.pad(positions, (0, 1)).to(box.device), box.on_card(tokens))
        yield step, (sequences, positions), got[:-1]
        lengths = lengths + counts


def results(dtype: torch.dtype, device: torch.device, head: int) -> Iterator[Result]:
    with sandbox(dtype, device) as box:
        layer = build(box, head)
        x = box.random(SEQUENCES, LENGTH, HIDDEN)
        with box.step():  # vLLM measures its memory with no batch.
            layer(torch.arange(LENGTH, device=device), box.on_card(x[0]))
        weights = {name: parameter.float().cpu() for name, parameter in layer.named_parameters()}
        scores = _scores(x, weights)
        for step, places, got in stepped(box, layer, x):
            case = f"a batch of {list(step)} tokens"
            lists = layer.topk_indices_buffer[: len(got)].cpu()
            is_listed = (lists[:, :, None] == torch.arange(LENGTH)).any(1)
            is_chosen, is_seen = _choice(is_listed, places[1])
            best = scores[places].topk(_CHOSEN).values.sum(1)
            yield Result(f"the indexer on {case}", 1 + (scores[places] * is_chosen).sum(1), 1 + best)
            yield Result(case, got.flatten(), _attended(x, weights, head, places, is_seen).flatten())


def _choice(is_listed: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The blocks whose first token is listed, and the tokens that a query should then see."""
    tokens = torch.arange(LENGTH)
    is_complete = tokens // _BLOCK < (positions[:, None] + 1) // _BLOCK
    is_in_chosen = is_listed[:, tokens - tokens % _BLOCK] & is_complete
    is_tail = ~is_complete & (tokens <= positions[:, None])
    return is_in_chosen[:, _BLOCK - 1 :: _BLOCK], is_in_chosen | is_tail


def _normed_and_rotated(heads: Tensor, weight: Tensor, stride: int = 1) -> Tensor:
    """`heads` is [sequences, places, heads, size], and its places are `stride` positions apart."""
    heads = F.rms_norm(heads, heads.shape[3:], 1 + weight, 1e-6)
    frequencies = _THETA ** -(torch.arange(0, _ROTATED, 2) / _ROTATED)
    angles = stride * torch.arange(heads.shape[1])[:, None, None] * frequencies
    first, second, rest = heads.tensor_split([_ROTATED // 2, _ROTATED], 3)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 3)


def _scores(x: Tensor, weights: dict[str, Tensor]) -> Tensor:
    """[sequences, positions, blocks], with zeros for the blocks that are not complete at a position."""
    q, k = F.linear(x, weights["indexer.index_qk_proj.weight"]).unflatten(2, (-1, _INDEX_HEAD)).split(_INDEX_HEADS, 2)
    q = _normed_and_rotated(q, weights["indexer.q_layernorm.weight"])
    k = _normed_and_rotated(k.unfold(1, _BLOCK, _BLOCK).mean(-1), weights["indexer.k_layernorm.weight"], _BLOCK)
    scores = torch.einsum("sphd,sbd->sphb", q, k[:, :, 0]).relu().sum(2)
    return scores * (torch.arange(k.shape[1]) < (torch.arange(LENGTH)[:, None] + 1) // _BLOCK)


def _attended(
    x: Tensor, weights: dict[str, Tensor], head: int, places: tuple[Tensor, Tensor], is_seen: Tensor
) -> Tensor:
    q_and_gate, k, v = F.linear(x, weights["qkv_proj.weight"]).unflatten(2, (-1, head)).split([2 * _HEADS, 1, 1], 2)
    q = _normed_and_rotated(q_and_gate[:, :, ::2], weights["q_norm.weight"])[places]
    k = _normed_and_rotated(k, weights["k_norm.weight"])
    heads = F.scaled_dot_product_attention(q, k[places[0], :, 0], v[places[0], :, 0], is_seen[:, None])
    return F.linear((heads * q_and_gate[:, :, 1::2][places].sigmoid()).flatten(1), weights["o_proj.weight"])
