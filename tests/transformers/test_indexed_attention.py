"""Models that pass `indices` to their attention function, on the op-by-op path.

Rounding can change an indexer's choice in a later layer, so each of our calls is compared with stock attention on that
call's own tensors.
"""

import copy
import sys

import pytest
import torch
import transformers

from tests.models import EXTRAS, SIZES, error, logits_in_pieces, tiny
from tests.support import assert_exact, launching
from tests.transformers.test_attention import attention_only
from vllm_rocm import trace
from vllm_rocm._transformers.attention import indexed, interface

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
OP = "sparse_attention"
_QWEN = {"indexer_budget": 8, "layer_types": ["indexed_attention"] * 2}
_LATENT = {
    **{"index_topk": 8, "index_head_dim": 32, "index_n_heads": 2, "num_key_value_heads": 4, "head_dim": 16},
    **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32},
    **{"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32},
}
MODELS = {
    "Qwen4ExpText": _QWEN | {"ple_layer_ids": None},
    "DeepseekV32": _LATENT,
    "GlmMoeDsa": _LATENT,
    "HYV4": _LATENT,  # It has sinks, and only eager attention.
}
SIMILAR_MODELS = {
    **dict.fromkeys(("Qwen4Text", "Qwen4MoeText"), _QWEN),
    **dict.fromkeys(("AXK2", "MistralLarge4Text"), _LATENT),
    "HYV4VLText": _LATENT | {"qk_rope_head_dim": 64, "index_head_dim": 64},
    "Dots3NoteText": _LATENT | {"layer_types": ["indexed_attention"] * 2},
    "Glm5NextText": _LATENT | {"qk_rope_head_dim": 0, "index_kpool": 4, "layer_types": ["indexed_attention"] * 2},
}


def build(family, device, **changes):
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip(f"this transformers has no {family}")
    if family in MODELS:
        return tiny(family, device=device, **MODELS[family] | changes)
    # Some of these have no class with a head.
    config = getattr(transformers, f"{family}Config")(**SIZES | EXTRAS.get(family, {}) | SIMILAR_MODELS[family])
    return getattr(transformers, f"{family}Model")(config).to(device, torch.bfloat16).eval().requires_grad_(False)


@pytest.fixture
def compared(monkeypatch):
    """Gets the output of each call of our attention, with stock's in the same dtype and in fp32."""
    ours = interface._attention
    results = []

    def attention(previous, layer, args, options):
        *tensors, _ = args
        config = copy.copy(layer.config)
        config._attn_implementation = previous
        function = interface.bind(layer, previous).site.function(previous)

        def stock(q, k, v):
            own_mask = transformers.masking_utils.build_attention_mask_from_topk(
                config, options["indices"], q, k.shape[2]
            )
            return function(layer, q, k, v, own_mask, **options)[0]

        result = ours(previous, layer, args, options)
        results.append((result[0], stock(*tensors), stock(*(tensor.float() for tensor in tensors))))
        return result

    monkeypatch.setattr(interface, "_attention", attention)
    return results


def assert_as_close_as_stock(results):
    ours, stock, exact = (torch.cat([each.flatten() for each in kind]) for kind in zip(*results, strict=True))
    assert error(ours, exact) <= 1.5 * error(stock, exact)


@pytest.mark.parametrize(
    ("family", "implementation", "static"),
    [
        *((family, None, False) for family in MODELS),
        ("Qwen4ExpText", "eager", True),
        ("DeepseekV32", "sdpa", True),
        *(pytest.param(family, None, False, marks=pytest.mark.slow) for family in SIMILAR_MODELS),
    ],
)
def test_a_padded_batch_on_both_sides_of_the_budget(one_backend, compared, family, implementation, static):
    model = build(family, one_backend.device, attn_implementation=implementation)
    ids = torch.randint(1, 96, (3, 30), device=one_backend.device)
    mask = torch.ones_like(ids)
    mask[0, :4] = mask[2, 9:12] = 0
    with trace() as calls, launching("list_slots"):
        logits_in_pieces(attention_only(model), ids, static, (6, 1, 20, 1, 1, 1), mask)
    assert [call.op for call in calls] == [OP] * 12
    assert_as_close_as_stock(compared)


@pytest.mark.parametrize("family", ["Qwen4ExpText", "DeepseekV32"])
def test_the_logits_of_one_layer_are_stocks(one_backend, family):
    """Its indexer has stock's input, and so makes stock's choice. Dense attention would be far from that."""
    changes = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "dtype": torch.float16}
    model = build(family, one_backend.device, **changes)
    ids = torch.randint(1, 96, (2, 30), device=one_backend.device)
    with trace() as calls:
        ours, stock = (logits_in_pieces(each, ids, pieces=(28, 1, 1)) for each in (attention_only(model), model))
    assert [call.op for call in calls] == [OP] * 3
    assert error(ours, stock) <= 4 * torch.finfo(torch.float16).eps * stock.float().std()


def test_packed_sequences(one_backend, compared):
    model = attention_only(build("Qwen4ExpText", one_backend.device))
    ids = torch.randint(1, 96, (1, 25), device=one_backend.device)
    starts = torch.tensor([0, 18, 25], dtype=torch.int32, device=ids.device)
    positions = torch.cat([torch.arange(18), torch.arange(7)])[None].to(ids.device)
    with trace() as calls:
        model(ids, position_ids=positions, cu_seq_lens_q=starts, cu_seq_lens_k=starts, use_cache=False)
    assert [call.op for call in calls] == [OP] * 2
    assert_as_close_as_stock(compared)


def test_a_long_prompt_within_the_budget_is_dense(one_backend, compared):
    model = attention_only(build("Qwen4ExpText", one_backend.device, indexer_budget=256))
    ids = torch.randint(1, 96, (1, 258), device=one_backend.device)
    with trace() as calls, launching("prefill_attention"):
        model(ids, attention_mask=(torch.arange(258, device=ids.device) > 2).long()[None])
    assert [call.op for call in calls] == ["paged_flash_attention"] * 2
    assert_as_close_as_stock(compared)


@pytest.mark.parametrize(
    ("family", "changes", "suits_sdpa"),
    [
        ("DeepseekV32", {}, True),
        ("DeepseekV32", {"attn_implementation": "eager"}, False),
        ("Qwen4ExpText", {"num_attention_heads": 12}, False),
    ],
)
def test_a_long_prompt_whose_heads_share_no_keys_goes_to_fused_sdpa(
    one_backend, monkeypatch, family, changes, suits_sdpa
):
    monkeypatch.setattr(indexed, "_LEAST_SDPA_INDICES", 8 * 70)
    model = attention_only(build(family, one_backend.device, **changes))
    with trace() as calls:
        logits_in_pieces(model, torch.randint(1, 96, (1, 71), device=one_backend.device), pieces=(70, 1))
    prompt = "torch" if suits_sdpa and one_backend.arch.has_matrix else OP
    assert [call.op for call in calls] == [prompt, prompt, OP, OP]
    assert prompt == OP or "SDPA is faster" in calls[0].reason


def test_a_call_that_goes_to_stock_has_stocks_bits_on_padding_too(one_backend):
    model = build("DeepseekV32", one_backend.device, dtype=torch.float32)
    ids = torch.randint(1, 96, (1, 12), device=one_backend.device)
    mask = (torch.arange(12, device=ids.device) > 2).long()[None]
    with trace() as calls:
        assert_exact(*(each(ids, attention_mask=mask).logits for each in (attention_only(model), model)))
    assert [(call.op, "float16" in call.reason) for call in calls] == [("torch", True)] * 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda mask: mask, None),
        (lambda mask: mask.index_fill(3, torch.tensor([1], device=mask.device), 0), "once each"),
        (lambda mask: mask - 0.5 * torch.arange(mask.shape[3], device=mask.device).to(mask.dtype), "bias"),
    ],
    ids=["the same", "one more key", "a bias"],
)
def test_a_mask_of_the_users_own_counts_before_the_indices(one_backend, monkeypatch, change, reason):
    changes = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "attn_implementation": "eager"}
    model = build("DeepseekV32", one_backend.device, **changes)
    ours = attention_only(model)
    ids = torch.randint(1, 96, (1, 20), device=one_backend.device)
    unchanged = ours(ids).logits
    module = sys.modules[type(model).__module__]
    stock = module.build_attention_mask_from_topk
    monkeypatch.setattr(module, "build_attention_mask_from_topk", lambda *args, **named: change(stock(*args, **named)))
    with trace() as calls:
        logits = ours(ids).logits
    (call,) = calls
    assert call.op == OP if reason is None else reason in call.reason
    assert_exact(logits, unchanged if reason is None else model(ids).logits)


@pytest.mark.slow
def test_a_step_compiles_whole(one_backend):
    model = attention_only(build("DeepseekV32", one_backend.device, first_k_dense_replace=2))
    ids = torch.randint(1, 96, (2, 14), device=one_backend.device)
    eager = logits_in_pieces(model, ids, True, (12, 1, 1))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad(), trace() as calls:
        assert_exact(logits_in_pieces(model, ids, True, (12, 1, 1), decode=compiled), eager)
    assert [call.op for call in calls] == [OP] * 6
