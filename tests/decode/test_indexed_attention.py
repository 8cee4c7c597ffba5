"""The block with an indexer, against transformers' own layer in fp32.

Rounding may swap two blocks whose scores nearly tie. So our choice is checked against stock's scores, and our result
against stock's for that choice.
"""

import copy
import itertools

import pytest
import torch
import transformers

import vllm_rocm
from tests.models import SIZES, error, with_lively_weights
from tests.support import assert_exact, launching
from vllm_rocm._decode.batch import Batch
from vllm_rocm._decode.blocks import indexed_attention
from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.blocks.indexed_attention import IndexedAttention, IndexedOperands, Indexer
from vllm_rocm._decode.blocks.projection import Projection, Residual
from vllm_rocm._decode.cache.tables import block_table
from vllm_rocm._decode.replay.replayer import Replayer
from vllm_rocm._ops.attention import int8_rows
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._transformers.generate.describe.leaves import linear_of

stock = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")

POSITIONS = 64
TURNING = 16
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 32}


class Layer:
    """Two sequences, of which the first has padding at its start and in its middle. The caches start as NaN."""

    def __init__(self, device, dtype, budget=16, block_size=4, is_int8=False, head=64):
        sizes = SIZES | INDEXER | {"head_dim": head, "indexer_budget": budget, "indexer_compress_ratio": block_size}
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": TURNING / head}
        config = transformers.Qwen4ExpTextConfig(**sizes, rope_parameters=rope, attn_implementation="sdpa")
        layer = with_lively_weights(stock.Qwen4ExpTextAttention(config, 0))
        self.layer = layer = layer.to(device, dtype).eval().requires_grad_(False)
        norms = {"q_weight": layer.q_norm.weight, "k_weight": layer.k_norm.weight, "eps": 1e-6, "offset": 1.0}
        qkv = Projection.of([linear_of(one) for one in (layer.q_proj, layer.k_proj, layer.v_proj)])
        weights = layer.indexer.q_layernorm.weight, layer.indexer.k_layernorm.weight
        self.block = IndexedAttention.of(
            Attention(qkv, head, 2, layer.scaling, None, gated=True, **norms),
            linear_of(layer.indexer.index_qk_proj),
            Indexer(32, *weights, 1e-6, 1.0, block_size, budget),
        )
        self.x = torch.randn(2, POSITIONS, 128, device=device).to(dtype)
        turns = 6 * torch.rand(2, POSITIONS, TURNING // 2, device=device)
        self.angles = torch.cat([turns.cos(), turns.sin()], 2)
        self.visible = torch.ones(2, POSITIONS, dtype=torch.bool, device=device)
        self.visible[0, :3] = self.visible[0, 21:23] = False
        self.numbers = torch.arange(2, dtype=torch.int32, device=device)
        self.table = block_table(self.visible, self.numbers, POSITIONS, None)
        k, v = (self.x.new_full((2 * POSITIONS, 1, 2, head), torch.nan) for _ in range(2))
        self.kv = [int8_rows.encoded(cache) if is_int8 else cache for cache in (k, v)]
        self.index_rows = self.x.new_full((2 * POSITIONS, 1, 1, 32 + TURNING), torch.nan)
        self.block_keys = self.x.new_full((POSITIONS // block_size, 2, 32), torch.nan).transpose(0, 1)

    def batch(self, first, end, is_step, width=POSITIONS, sign=1):
        """A prompt ends with a spare row."""
        sequences, positions = self.visible[:, first:end].nonzero().T
        positions = positions + first
        starts = torch.nn.functional.pad(self.visible[:, first:end].sum(1).cumsum(0), (1, 0)).int()
        rows = [
            sign * self.x[sequences, positions],
            self.angles[sequences, positions],
            (2 * positions + sequences).int(),
        ]
        if not is_step:
            rows = [torch.cat([each, torch.full_like(each[:1], -1)]) for each in rows]
        x, angles, slots = rows
        operands = IndexedOperands(*self.kv, self.table[:, :width], slots, self.index_rows, self.block_keys)
        lengths = self.visible[:, :end].sum(1).int()
        return Batch(x, starts, lengths, self.numbers, new_counters(x.device), [angles], [operands], is_step)

    def run(self, batch):
        return self.block(Residual(batch.x), batch.caches[0], batch)


def stock_result(layer, dtype, indices, monkeypatch):
    """Returns the output for that choice, and the scores of the blocks."""
    scores = []
    monkeypatch.setattr(stock, "select_compression_indices", lambda own, *_, **__: scores.append(own) or indices)
    module = copy.deepcopy(layer.layer).to(dtype)
    module.o_proj = torch.nn.Identity()
    angles = tuple(half.repeat(1, 1, 2).to(dtype) for half in layer.angles.chunk(2, 2))
    counts = torch.nn.functional.pad(layer.visible.cumsum(1), (1, 0))
    return module(layer.x.to(dtype), angles, counts)[0][layer.visible], scores[0]


def check_against_stock(layer, monkeypatch, slack=1.5):
    """Runs a prompt within the budget, one beyond it, tokens, and drafts after rejected ones. Returns the kernels."""
    indexer = layer.block.indexer
    lists = []
    kernels = set()
    select = indexed_attention.SELECT_TOKENS
    monkeypatch.setattr(indexed_attention, "SELECT_TOKENS", lambda *each: lists.append(each[0]) or select(*each))
    ours = layer.x.new_zeros(2, POSITIONS, 4 * layer.block.attention.head)
    indices = torch.full((2, POSITIONS, indexer.list_width), -1, dtype=torch.int32, device=ours.device)
    with vllm_rocm.trace() as calls:
        for first, end in itertools.pairwise([0, 14, 43, 44, 45, 46, 47, 49, 54, 55, POSITIONS]):
            is_step = first >= 43
            if first in (44, 47, 49):
                layer.run(layer.batch(first, first + 6, is_step, sign=-1))
            with launching("top_tokens") as launches:
                out = layer.run(layer.batch(first, end, is_step, indexer.list_width if first == 0 else POSITIONS))
            kernels |= {launch.kernel for launch in launches}
            own = layer.visible[:, first:end]
            ours[:, first:end][own] = out[: own.sum()]
            indices[:, first:end][own] = lists[-1][: own.sum()].div(2, rounding_mode="floor")
    assert {"index_tokens", "select_tokens", "rope_attention"} <= {call.op for call in calls}

    exact, scores = stock_result(layer, torch.float32, indices, monkeypatch)
    rounded, rounded_scores = stock_result(layer, ours.dtype, indices, monkeypatch)
    assert error(ours[layer.visible], exact) <= slack * error(rounded, exact)
    size = indexer.block_size
    for sequence, visible in enumerate(layer.visible):
        positions = visible.nonzero()[:, 0].tolist()
        for rank, position in enumerate(positions):
            chosen = [positions.index(each) for each in indices[sequence, position].tolist() if each >= 0]
            complete = (rank + 1) // size
            blocks = sorted({each // size for each in chosen} - {complete})
            tokens = [block * size + i for block in blocks for i in range(size)]
            assert chosen == [*tokens, *range(complete * size, rank + 1)]
            assert len(blocks) == min(complete, indexer.budget // size)
            if left_out := sorted(set(range(complete)) - set(blocks)):
                own, rounded_own = (each[sequence, position, :complete] for each in (scores, rounded_scores))
                assert own[left_out].max() - own[blocks].min() <= 2 * (rounded_own - own).abs().max()
    return kernels


def test_prompts_tokens_and_drafts_with_padding(backend, monkeypatch):
    check_against_stock(Layer(backend.device, torch.float16), monkeypatch)


@pytest.mark.parametrize(("budget", "block_size"), [(16, 4), (18, 3), (16, 1)])
def test_bf16_and_other_blocks(one_backend, monkeypatch, budget, block_size):
    check_against_stock(Layer(one_backend.device, torch.bfloat16, budget, block_size), monkeypatch)


def test_a_prompt_under_masks(one_backend, monkeypatch):
    kernels = check_against_stock(Layer(one_backend.device, torch.float16, head=256), monkeypatch)
    assert ("masked_prefill<f16, f16>" in kernels) == one_backend.arch.has_matrix


def test_an_int8_cache(one_backend, monkeypatch):
    """Its codes have about the precision of bf16, so they double the error of a bf16 layer."""
    check_against_stock(Layer(one_backend.device, torch.bfloat16, is_int8=True), monkeypatch, slack=2 * 1.5)


def kernels_of(layer, batch):
    """Those from the indexer on, and how many the projections took."""
    with launching() as launches:
        layer.run(batch)
    names = [launch.kernel.partition("<")[0] for launch in launches]
    return names[names.index("index_tokens") :], names.index("index_tokens")


def test_the_launches_of_a_token_of_drafts_and_of_a_short_prompt(one_backend):
    layer = Layer(one_backend.device, torch.bfloat16)
    short, _ = kernels_of(layer, layer.batch(0, 19, False, 19))
    assert short[:4] == ["index_tokens", "top_tokens", "rope_and_cache", "prefill_attention"]
    layer.run(layer.batch(19, 40, False))
    choice = ["index_tokens", "score_blocks", "top_tokens"]
    assert kernels_of(layer, layer.batch(40, 41, True)) == ([*choice, "decode_attention"], 1)
    assert kernels_of(layer, layer.batch(41, 43, True)) == ([*choice, "rope_and_cache", "decode_attention"], 1)


@pytest.mark.parametrize("is_int8", [False, True], ids=["bf16", "int8"])
def test_sparse_equals_dense_below_its_budget(backend, is_int8):
    """Where the table is wider than the budget, too. One token beyond it, they differ."""
    layer = Layer(backend.device, torch.bfloat16, budget=28, is_int8=is_int8)
    layer.run(layer.batch(0, 29, False, 31))
    for position in range(29, 32):
        batch = layer.batch(position, position + 1, True)
        sparse = layer.run(batch)
        dense = layer.block.attention(Residual(batch.x), batch.caches[0][:4], batch)
        assert_exact(sparse[0], dense[0])
        assert torch.equal(sparse[1], dense[1]) == (position < 31)


def test_a_trace_from_within_the_budget_is_replayed_beyond_it(one_backend):
    layer = Layer(one_backend.device, torch.bfloat16)
    layer.visible[0] = True
    layer.table = block_table(None, layer.numbers, POSITIONS, None)
    replayer = Replayer(layer.x.device, traces_at_once=True)
    runs = []
    for first, width in ((0, 16), (8, 16), (16, 32), (24, POSITIONS)):
        batch = layer.batch(first, first + 8, True, width)
        inputs = batch.tensors()
        (got,), _ = replayer.run("step", lambda batch=batch: runs.append(batch) or [layer.run(batch)], inputs)
        expected = layer.run(batch)
        assert_exact(got, expected)
        (got,), _ = replayer.recorded("step", inputs).start()
        assert_exact(got, expected)
    assert len(runs) == 1
