"""vLLM's `Attention` layer on our backend, against its Triton backend and against fp64."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from vllm.config import AttentionConfig, CacheConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform, rocm
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadata
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend

import vllm_rocm
from tests.paged import Batch, assert_attends
from tests.support import launching

LENGTHS = [(1, 21), (18, 18), (3, 20)]
BLOCK = 16
PADDING = 2
KERNELS = "prefill_attention", "decode_attention"


def layer_for(config, backend, batch, cache="auto", **options):
    config.attention_config = AttentionConfig(backend=backend)
    heads, head = batch.q.shape[1:]
    with set_default_torch_dtype(batch.q.dtype):
        layer = Attention(
            heads, head, 0.1, 2, cache_config=CacheConfig(cache_dtype=cache), prefix=f"{backend}", **options
        )
    dtype = batch.q.dtype if cache == "auto" else torch.uint8
    layer.kv_cache = torch.zeros(2 * len(LENGTHS) + 1, 2, BLOCK, 2 * head, dtype=dtype)
    return layer


def run(config, layer, batch, **changes):
    """Caches each sequence's earlier tokens, then runs one step that is padded as for a graph."""
    table = torch.arange(2 * len(LENGTHS), 0, -1, dtype=torch.int32).view(-1, 2)
    new = []
    for blocks, (queries, keys), k, v in zip(table, LENGTHS, batch.k, batch.v, strict=True):
        slots = (blocks[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:keys]
        if keys > queries:
            layer.impl.do_kv_cache_update(layer, k[:-queries], v[:-queries], layer.kv_cache, slots[:-queries])
        new.append((k[-queries:], v[-queries:], slots[-queries:]))
    k, v, slots = map(torch.cat, zip(*new, strict=True))
    q, k, v = (torch.nn.functional.pad(t.flatten(1), (0, 0, 0, PADDING)) for t in (batch.q, k, v))
    slots = torch.nn.functional.pad(slots, (0, PADDING), value=-1)
    fields = {field.name: None for field in dataclasses.fields(TritonAttentionMetadata)} | {
        "num_actual_tokens": len(batch.q),
        "max_query_len": 18,
        "query_start_loc": torch.tensor(batch.starts, dtype=torch.int32),
        "max_seq_len": 21,
        "seq_lens": torch.tensor([keys for _, keys in LENGTHS], dtype=torch.int32),
        "block_table": table,
        "causal": True,
    }
    metadata = TritonAttentionMetadata(**fields | changes)
    with set_forward_context(metadata, config, slot_mapping={layer.layer_name: slots}):
        return layer(q, k, v)[:-PADDING].view(batch.q.shape)


SINKS = torch.tensor([0.5, 2.0, -1.0, 3.0])
CASES = {
    "plain": ({}, {}),
    "window": ({"per_layer_sliding_window": 5}, {"window": 5}),
    "softcap_and_sinks": ({"logits_soft_cap": 1.5, "sinks": SINKS}, {"softcap": 1.5, "sinks": SINKS}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_mixed_batch_gives_tritons_result_and_cache(card, start, config, case):
    start()
    options, meaning = CASES[case]
    batch = Batch(card, LENGTHS, head=64, dtype=torch.float16)
    ours, theirs = (layer_for(config, name, batch, **options) for name in ("CUSTOM", "TRITON_ATTN"))
    with launching(*KERNELS), vllm_rocm.trace() as calls:
        got = run(config, ours, batch)
    assert {call.op for call in calls} == {"write_kv_cache", "merging_attention"}
    assert_attends(got, batch.exact(scale=0.1, **meaning))
    torch.testing.assert_close(got, run(config, theirs, batch), rtol=0, atol=4e-3)
    assert torch.equal(ours.kv_cache, theirs.kv_cache)


def test_the_metadata_needs_no_slot_mapping(card, start, config, load):
    start()
    batch = Batch(card, LENGTHS, head=96, dtype=torch.float16)
    layer = layer_for(config, None, batch)
    assert "took over attention (1 layer)" in load(layer)[-1]
    with launching(*KERNELS):
        assert_attends(run(config, layer, batch), batch.exact(scale=0.1))


def test_a_split_context_takes_one_launch(card, start, config):
    start()
    batch = Batch(card, [(1, 150)], head=64, dtype=torch.float16)
    layer = layer_for(config, "CUSTOM", batch)
    q, k_cache, v_cache, table, starts, lengths, *_ = batch.tensors()
    fields = {field.name: None for field in dataclasses.fields(TritonAttentionMetadata)}
    fields |= {"num_actual_tokens": 1, "max_query_len": 1, "max_seq_len": 150, "causal": True}
    metadata = TritonAttentionMetadata(
        **fields | {"query_start_loc": starts, "seq_lens": lengths, "block_table": table}
    )
    kv_cache = torch.cat([k_cache, v_cache], 3).transpose(1, 2)
    for _ in range(2):
        with launching("decode_attention") as launches:
            got = layer.impl.forward(layer, q, None, None, kv_cache, metadata, torch.empty_like(q))
        assert_attends(got, batch.exact(scale=0.1))
    assert [launch.splits for launch in launches] == [5]


def test_an_fp8_cache_arrives_as_bytes(card, start, config):
    start()
    batch = Batch(card, LENGTHS, head=128)
    layer = layer_for(config, "CUSTOM", batch, cache="fp8")
    layer._k_scale.fill_(0.5), layer._v_scale.fill_(0.25)
    fp8 = torch.float8_e4m3fnuz if card.arch.id == "gfx942" else torch.float8_e4m3fn
    with launching(*KERNELS):
        got = run(config, layer, batch)
    batch.k, batch.v = ([(t.float() / scale).to(fp8) for t in ts] for ts, scale in ((batch.k, 0.5), (batch.v, 0.25)))
    assert_attends(got, batch.exact(scale=0.1, k_scale=0.5, v_scale=0.25))


@pytest.mark.parametrize("keys", [1, 4096])
def test_a_graph_may_replay_contexts_other_than_those_captured(card, start, config, keys):
    start()
    batch = Batch(card, LENGTHS, head=64)
    with launching(*KERNELS):
        got = run(config, layer_for(config, "CUSTOM", batch), batch, max_seq_len=keys)
    assert_attends(got, batch.exact(scale=0.1))


@pytest.mark.parametrize("card", ["gfx942"], indirect=True)
@pytest.mark.parametrize(("head", "options"), [(36, {}), (64, {"alibi_slopes": [0.5, 0.25, 0.125, 1.0]})], ids=str)
def test_what_we_lack_goes_to_triton(card, start, config, head, options):
    start()
    batch = Batch(card, LENGTHS, head=head, dtype=torch.float16)
    with vllm_rocm.trace() as calls:
        got, native = (run(config, layer_for(config, n, batch, **options), batch) for n in ("CUSTOM", "TRITON_ATTN"))
    assert "merging_attention" not in {call.op for call in calls}
    assert torch.equal(got, native)


def test_mixed_batches_are_kept_out_of_full_graphs(card, start, config):
    start()
    builder = layer_for(config, "CUSTOM", Batch(card, LENGTHS, head=64)).attn_backend.get_builder_cls()
    assert builder.get_cudagraph_support(config, None) == AttentionCGSupport.UNIFORM_BATCH


def chosen(
    config, head=128, ratio=4, window=None, is_hybrid=False, named=None, architecture="LlamaForCausalLM", **options
):
    config.attention_config = AttentionConfig(backend=named)
    answers = {
        "get_sliding_window": lambda _: window,
        "is_hybrid": is_hybrid,
        "get_num_attention_heads": lambda *_: 2 * ratio,
        "get_num_kv_heads": lambda *_: 2,
        "architecture": architecture,
    }
    config.model_config.__class__ = type("ModelConfig", (type(config.model_config),), answers)
    return get_attn_backend(head, torch.float16, options.pop("cache", "auto"), **options).get_name()


@pytest.mark.parametrize(
    ("model", "served_on"),
    [
        ({}, ["gfx1151", "gfx942"]),
        ({"head": 64}, ["gfx942"]),
        ({"ratio": 1}, ["gfx942"]),
        ({"cache": "fp8"}, ["gfx942"]),
        ({"head": 96}, []),
        ({"head": 256}, []),
        ({"window": 512}, []),
        ({"is_hybrid": True}, []),
        ({"has_sink": True}, []),
    ],
    ids=str,
)
def test_with_no_flag_attention_is_ours_unless_vllms_hip_kernel_serves_the_model(card, start, config, model, served_on):
    start()
    assert chosen(config, **model) == ("ROCM_ATTN" if card.arch.id in served_on else "CUSTOM")


def test_a_backend_that_the_user_names_wins_and_naming_the_feature_does_not_need_one(start, config):
    start("attention")
    assert (chosen(config, named="TRITON_ATTN"), chosen(config)) == ("TRITON_ATTN", "CUSTOM")


@pytest.mark.parametrize("layer", [{"head": 36}, {"cache": "fp8_e5m2"}, {"attn_type": "encoder_only"}], ids=str)
def test_a_layer_that_we_could_not_serve_keeps_vllms_backend(start, config, layer):
    start()
    assert chosen(config, **layer) != "CUSTOM"


def test_a_model_that_asserts_on_tritons_name_keeps_vllms_backend(start, config):
    start()
    assert chosen(config, head=96, architecture="Rnj1ForCausalLM") != "CUSTOM"


def test_adaptive_verification_keeps_the_graphs_that_it_needs(start, config):
    start()
    assert chosen(config, head=96) == "CUSTOM"
    layer = AttentionSelectorConfig(96, torch.float16, "auto", None, use_adaptive_verification=True)
    assert current_platform.get_attn_backend_cls(None, layer).startswith("vllm.")


@pytest.mark.parametrize(("named", "expected"), [(None, "CUSTOM"), ("TRITON_ATTN", "TRITON_ATTN")])
def test_the_backend_that_vllm_sets_for_gemma_4_is_not_the_users_choice(start, config, named, expected):
    from vllm.model_executor.models.config import Gemma4Config

    start()
    chosen(config, named=named)
    heads = [SimpleNamespace(head_size=256), SimpleNamespace(head_size=512)]
    llama = config.model_config
    config.model_config = SimpleNamespace(
        model_arch_config=type("Layers", (list,), {"total_num_hidden_layers": 2})(heads),
        hf_text_config=SimpleNamespace(layer_types=["sliding_attention", "full_attention"]),
    )
    Gemma4Config.verify_and_update_config(config)
    config.model_config = llama
    assert get_attn_backend(512, torch.float16, "auto").get_name() == expected


def test_aiter_is_kept_where_vllm_chooses_it(start, config, monkeypatch):
    aiter = AttentionBackendEnum.ROCM_AITER_FA
    monkeypatch.setattr(rocm.RocmPlatform, "get_valid_backends", lambda *_, **__: ([(aiter, 0)], {}))
    start()
    assert chosen(config, head=256) != "CUSTOM"


def test_profiling_has_no_metadata(card, start, config):
    start()
    batch = Batch(card, LENGTHS, head=64)
    layer = layer_for(config, "CUSTOM", batch)
    k = batch.q[:, :2].flatten(1)
    with set_forward_context(None, config):
        assert not layer(batch.q.flatten(1), k, k).any()
