"""Layers and experts of 2, 3 and 8 bits and of NVFP4, through vLLM's configs and weight loaders, against fp64."""

import functools

import pytest
import torch

pytest.importorskip("vllm")

from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear

from tests.checkpoints import GPTQ, compressed
from tests.other_widths import integer_layer
from tests.transformers.checkpoint import test_other_widths as stored
from tests.vllm import test_experts
from tests.vllm.layers import as_rank, assert_product, config_for, loaded
from tests.vllm.marks import one_card

pytestmark = pytest.mark.usefixtures("config")
K = 256
BY_ROW = {"strategy": "channel", "group_size": None}


def _without_zeros(packing, bits, is_by_row=False):
    return lambda m, k: integer_layer(packing, bits, m, k, k if is_by_row else 32, symmetric=True)


# The settings, and what makes a layer from m and k.
KINDS = {
    **{name: (GPTQ | {"sym": False} | kind[0], kind[1]) for name, kind in stored.KINDS.items() if "gptq" in name},
    **{name: kind for name, kind in stored.KINDS.items() if "gptq" not in name},
    **{
        f"auto-round {bits}": (stored.AUTO_ROUND | {"bits": bits, "sym": True}, _without_zeros("gptq", bits))
        for bits in (2, 3, 8)
    },
    "gptq 4": (GPTQ | {"sym": False}, functools.partial(integer_layer, "gptq", 4)),
    "W8A16 by row": (compressed(num_bits=8, **BY_ROW), _without_zeros("words", 8, is_by_row=True)),
}


def feature_of(kind):
    return "nvfp4" if "nvfp4" in kind else "integers"


def qkv(kind):
    settings, make = KINDS[kind]
    parts = {name: make(m, K) for name, m in (("q", 128), ("k", 64), ("v", 64))}
    layer = loaded(QKVParallelLinear, K, 32, 4, 2, parts=parts, settings=settings)
    return layer, [values for _, values in parts.values()]


@one_card
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_of_a_merged_layer(start, load, kind):
    start()
    layer, values = qkv(kind)
    assert_product(layer, torch.cat(values))
    assert f"took over {feature_of(kind)} (1 layer)" in load(layer)[-1]


@one_card
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_of_experts(start, load, monkeypatch, kind):
    start()
    layer, values = test_experts.loaded_as(config_for(KINDS[kind][0]), lambda _, m, k: KINDS[kind][1](m, k))
    for tokens in (1, 40):
        test_experts.assert_mixes(layer, values, test_experts.chosen(tokens))
    assert "took over experts (1 layer)" in load(layer)[-1]
