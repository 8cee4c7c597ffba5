"""GGUF's layers and experts, loaded as vllm-gguf-plugin hands them over, against `gguf.dequantize` in fp64."""

import functools
from importlib import metadata

import pytest
import torch

pytest.importorskip("vllm_gguf_plugin")

import gguf
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_gguf_plugin import GGUFConfig
from vllm_gguf_plugin.weights_adapter import get_weights_adapter

from tests.support import launching
from tests.transformers.gguf.cases import source_model
from tests.transformers.gguf.converter import converted
from tests.vllm import test_experts
from tests.vllm.layers import GGUF, HALF, as_rank, assert_product, config_for, gguf_layer, loaded
from tests.vllm.marks import one_card
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._weights.block import shared_launch
from vllm_rocm._weights.block.gguf_blocks import GGUF_TYPES

pytestmark = [one_card, pytest.mark.usefixtures("config")]
K = 256


def plain(part, k=K, m=48):
    return loaded(RowParallelLinear, k, m, parts={None: part}, settings=GGUF, reduce_results=False)


def qkv(types, kv_heads=2, **options):
    sizes = 128, 32 * kv_heads, 32 * kv_heads
    parts = {name: gguf_layer(type, m, K) for name, type, m in zip("qkv", types, sizes, strict=True)}
    in_the_files_order = dict(sorted(parts.items()))
    layer = loaded(QKVParallelLinear, K, 32, 4, kv_heads, parts=in_the_files_order, settings=GGUF, **options)
    return layer, [values for _, values in parts.values()]


def experts(types, width=256, **options):
    by_name = dict(zip(("gate", "up", "down"), types, strict=True))

    def make(name, m, k):
        return gguf_layer(by_name[name], m, k, scales=(2e-4, -1e-4))

    return test_experts.loaded_as(config_for(GGUF), make, width, K, **options)


@pytest.mark.parametrize("type", GGUF_TYPES)
def test_every_type(start, load, type):
    start()
    part = gguf_layer(type, 48, K)
    layer = plain(part)
    assert_product(layer, part[1])
    assert "took over gguf (1 layer)" in load(layer)[-1]


@pytest.mark.parametrize(
    ("types", "products"),
    [(("Q4_K", "Q4_K", "Q4_K"), 1), (("Q4_K", "Q4_K", "Q6_K"), 2), (("IQ4_XS", "MXFP4", "IQ4_XS"), 3)],
)
def test_the_parts_of_a_layer_may_differ_in_type(start, types, products):
    start()
    bias = torch.randn(256).half()
    layer, values = qkv(types, bias=bias)
    assert_product(layer, torch.cat(values), bias)
    with launching() as launches:
        layer(torch.randn(1, K).half())
    assert len(launches) == products


def test_a_tensor_may_hold_several_parts(start, monkeypatch):
    """As Phi-3's do."""
    as_rank(monkeypatch, 1)
    start()
    part = gguf_layer("Q5_K", 128, K)
    layer = loaded(MergedColumnParallelLinear, K, [64, 64], parts={None: part}, settings=GGUF)
    assert_product(layer, torch.cat([part[1][32:64], part[1][96:]]))


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_share_the_rows_out_and_both_hold_a_lone_head_of_keys(start, monkeypatch, rank):
    as_rank(monkeypatch, rank)
    start()
    layer, (q, k, v) = qkv(("Q4_K", "Q5_K", "Q6_K"), kv_heads=1)
    assert_product(layer, torch.cat([q.chunk(2)[rank], k, v]))


@pytest.mark.parametrize(("rank", "ranks"), [(0, 2), (1, 2), (2, 4)])
def test_a_ranks_share_may_cut_a_block(start, monkeypatch, rank, ranks):
    as_rank(monkeypatch, rank, ranks)
    start()
    part = gguf_layer("Q4_K", 48, 768)
    assert_product(plain(part, 768), part[1].chunk(ranks, 1)[rank])
    layer, values = experts(("Q4_K", "Q4_K", "Q6_K"), 768)
    own = {name: each.chunk(ranks, 2 if name == "down" else 1)[rank] for name, each in values.items()}
    test_experts.assert_mixes(layer, own, test_experts.chosen(3))


@pytest.mark.parametrize("rank", [0, 1])
def test_an_embedding_stays_packed_and_is_its_own_head(start, monkeypatch, rank):
    """vLLM pads the vocabulary of 96 to 128."""
    as_rank(monkeypatch, rank)
    start()
    tensors, values = gguf_layer("Q6_K", 96, K)
    with set_default_torch_dtype(HALF):
        embedding, head = (
            kind(96, K, quant_config=config_for(GGUF)) for kind in (VocabParallelEmbedding, ParallelLMHead)
        )
    for name, tensor in tensors.items():
        embedding.get_parameter(name).weight_loader(embedding.get_parameter(name), tensor)
    embedding.quant_method.process_weights_after_loading(embedding)
    assert sum(each.nbytes for each in embedding.parameters()) < 64 * K
    own = torch.nn.functional.pad(values, (0, 0, 0, 32)).chunk(2)[rank]
    ids = torch.randperm(64)
    with launching():
        assert torch.equal(embedding.quant_method.embedding(embedding, ids), own[ids].half())
    tied = head.tie_weights(embedding)
    assert_product(functools.partial(tied.quant_method.apply, tied, bias=tied.bias), own)


@pytest.mark.parametrize(
    "types",
    [
        ("Q4_K", "Q4_K", "Q6_K"),
        ("IQ4_XS", "Q5_K", "Q5_1"),
        ("MXFP4", "Q4_K", "Q4_K"),
        ("MXFP4", "MXFP4", "Q8_0"),
        ("IQ2_S", "IQ2_XS", "MXFP4"),
    ],
)
def test_the_projections_of_experts_may_differ_in_type(start, load, types):
    start()
    layer, values = experts(types)
    for tokens in (1, 40):
        test_experts.assert_mixes(layer, values, test_experts.chosen(tokens))
    (line,) = load(layer)
    assert "took over experts (1 layer)" in line


def test_the_log_names_experts_that_no_kernel_takes(start, load, monkeypatch):
    start()
    monkeypatch.setattr(shared_launch, "_BOTTOM", shared_launch._TOP)  # Any two scales are then too far apart.
    layer, _ = experts(("MXFP4", "Q4_K", "Q4_K"))
    assert "WARNING vllm_rocm computes some experts in torch" in load(layer)[0]


def test_experts_of_floats(start):
    start()
    quant_config = GGUFConfig([f"mlp.experts.0.{name}_proj" for name in ("gate", "up", "down")])
    layer, values = test_experts.loaded_as(quant_config, lambda _, m, k: test_experts.projection("dense", m, k))
    test_experts.assert_mixes(layer, values, test_experts.chosen(3))


def test_a_layer_compiles_as_one_graph(start):
    start()
    layer, _ = qkv(("Q4_K", "Q4_K", "Q6_K"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(3, K).half()
    with launching():
        assert torch.equal(compiled(x), layer(x))


def test_an_unknown_type_is_refused_by_name(start):
    start()
    tensors = {"qweight_type": torch.tensor(gguf.GGMLQuantizationType.TQ2_0)}
    with pytest.raises(UnsupportedError, match=r"mlp\.proj is TQ2_0; vllm_rocm takes Q4_0"):
        plain((tensors, None))


def test_a_file_of_another_model_is_refused(start):
    start()
    with pytest.raises(ValueError, match=r"mlp\.proj has rows of 512, and the model's config gives it 256"):
        plain(gguf_layer("Q4_K", 48, 512))


def test_a_missing_part_is_named(start):
    start()
    with pytest.raises(ValueError, match=r"has 64 of the 128 rows of model\.layers\.0\.mlp\.proj"):
        loaded(MergedColumnParallelLinear, K, [64, 64], parts={1: gguf_layer("Q4_0", 64, K)}, settings=GGUF)


def test_a_damaged_scale_is_named(start):
    start()
    with pytest.raises(ValueError, match=r"mlp\.proj is damaged: a scale is NaN or infinite"):
        plain(gguf_layer("Q8_0", 48, K, scales=(torch.inf,)))


def handed_over(model):
    """The tensors of attention in the converted model, as the GGUF plugin passes them on."""
    tensors = converted(model).tensors
    names = {f"self_attn.{x}_proj.{end}": f"blk.0.attn_{x}.{end}" for x in "qkv" for end in ("weight", "bias")}
    stored = ((name, torch.from_numpy(tensors[own])) for name, own in names.items() if own in tensors)
    return dict(get_weights_adapter(model.config).map_weights(stored))


@pytest.mark.parametrize("case", ["llama", "granite", "qwen3"])
def test_the_rows_of_q_and_k_get_their_order_back(start, case):
    model = source_model(case)
    start()
    for name, tensor in handed_over(model).items():
        assert torch.equal(tensor, model.model.layers[0].get_parameter(name)), name


def test_the_gguf_plugin_alone_leaves_them_reordered():
    """Once this fails, our repair can go."""
    model = source_model("llama")
    assert not torch.equal(handed_over(model)["self_attn.q_proj.weight"], model.model.layers[0].self_attn.q_proj.weight)


def test_another_release_of_the_gguf_plugin_is_not_corrected(start, load, monkeypatch):
    model = source_model("llama")
    theirs = handed_over(model)
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.0.6" if name == "vllm-gguf-plugin" else version(name))
    start()
    assert all(torch.equal(tensor, theirs[name]) for name, tensor in handed_over(model).items())
    assert "leaves the order of q's and k's rows to vllm-gguf-plugin 0.0.6" in load()[0]
