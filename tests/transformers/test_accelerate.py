import copy
import pickle
import warnings
from collections import Counter

import pytest
import torch
import transformers
from torch import nn

import vllm_rocm
from tests.models import FAMILIES, error, tiny
from tests.support import assert_exact, launching
from vllm_rocm import Int4Weight, accelerate, trace


@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_and_norm_runs_on_our_kernels(one_backend, family):
    model = tiny(family, device=one_backend.device)
    ids = torch.randint(96, (2, 9), device=one_backend.device)
    exact = copy.deepcopy(model).float()(ids).logits
    stock = model(ids).logits
    keys = list(model.state_dict())
    norms = sum("RMSNorm" in type(module).__name__ for module in model.modules())
    assert accelerate(accelerate(model)) is model
    with trace() as calls, launching():
        ours = model(ids).logits
    counts = Counter(call.op for call in calls)
    assert counts["rms_norm"] == norms and "torch" not in counts
    assert (
        sum(count for op, count in counts.items() if "norm" not in op and "attention" not in op and "cache" not in op)
        == 15
    )
    assert error(ours, exact) <= 1.5 * error(stock, exact)
    assert list(model.state_dict()) == keys
    assert_exact(pickle.loads(pickle.dumps(model))(ids).logits, ours)


def test_ties_hooks_and_subclasses(one_backend):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Doubled(8, 8)).half().to(one_backend.device)
    model[1].weight = model[0].weight
    seen = []
    model[0].register_forward_hook(lambda *_: seen.append(True))
    with torch.no_grad(), trace() as calls:
        accelerate(model)(one_backend.ints(1, 8, dtype=torch.float16))
    assert len(calls) == 2 and seen and model[1].weight is model[0].weight and type(model[2]) is Doubled


def test_a_misaligned_weight_is_moved_once(one_backend):
    layer = nn.Linear(8, 16, bias=False)
    layer.weight = nn.Parameter(one_backend.ints(129, dtype=torch.float16)[1:].view(16, 8), requires_grad=False)
    with launching():
        accelerate(layer)(one_backend.ints(1, 8, dtype=torch.float16))


def test_a_norm_with_another_formula_is_left_alone(one_backend, monkeypatch):
    model = tiny("Llama", device=one_backend.device)
    kind = type(model.model.norm)
    original = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: original(self, x - x.mean(-1, keepdim=True)))
    assert type(accelerate(model).model.norm) is kind


def test_qwen3_nexts_gated_norm(one_backend):
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

    norm = Qwen3NextRMSNormGated(64).to(one_backend.device).requires_grad_(False)
    norm.weight.normal_()
    x, gate = one_backend.randn(2, 3, 64, dtype=torch.float32)
    expected = norm(x, gate)
    with trace() as calls:
        torch.testing.assert_close(accelerate(norm)(x, gate), expected)
    assert [call.op for call in calls] == ["gated_rms_norm"]


@pytest.mark.parametrize("tied", [False, True])
def test_int4(one_backend, tied):
    model = tiny("Qwen2", device=one_backend.device, tie_word_embeddings=tied)
    ids = torch.randint(96, (1, 5), device=one_backend.device)
    dense = copy.deepcopy(model)
    keep = ["lm_head"] if tied else []
    accelerate(accelerate(model, int4=128, keep=keep), int4=128, keep=keep)
    weights = {name: module for name, module in model.named_modules() if isinstance(module, Int4Weight)}
    assert len(weights) == 15 - tied
    for name, weight in weights.items():
        assert weight.group_size == (32 if "down_proj" in name else 128)
        dense.get_parameter(name).copy_(weight.dequantize())
    with trace() as calls:
        ours = model(ids).logits
    assert Counter(call.op for call in calls)["int4_gemm"] == len(weights)
    stock = dense(ids).logits
    exact = dense.float()(ids).logits
    assert error(ours, exact) <= 1.5 * error(stock, exact)
    assert not any(name in weights for name, _ in model.named_parameters())


@pytest.mark.filterwarnings("ignore:vllm_rocm. only")
def test_int4_leaves_a_ragged_layer_dense_and_a_refused_model_unchanged():
    model = nn.Sequential(nn.Linear(64, 40), nn.Linear(40, 64), nn.Linear(64, 8))
    broken = copy.deepcopy(model)
    broken[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="can't quantize 2: weight holds NaN"):
        accelerate(broken, int4=True)
    assert all(type(layer) is nn.Linear for layer in broken)
    assert [isinstance(layer.weight, vllm_rocm.Int4Weight) for layer in accelerate(model, int4=True)] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("family", ["Phi3", "Glm4", "GptOss", "Olmo2", "Granite"])
@pytest.mark.filterwarnings("ignore:vllm_rocm. only")
def test_the_norms_of_other_families(one_backend, family):
    model = tiny(family, device=one_backend.device)
    ids = torch.randint(96, (1, 5), device=one_backend.device)
    exact, stock = (each(ids).logits for each in (copy.deepcopy(model).float(), model))
    with trace() as calls:
        ours = accelerate(model)(ids).logits
    assert sum(call.op == "rms_norm" for call in calls) == sum("RMSNorm" in type(m).__name__ for m in model.modules())
    assert error(ours, exact) <= 1.5 * error(stock, exact)


@pytest.mark.parametrize("affine", [False, True])
def test_torchs_norm(one_backend, affine):
    norm = nn.RMSNorm(40, 1e-5, affine, one_backend.device).requires_grad_(False)
    x = one_backend.randn(3, 40, dtype=torch.float32)
    expected = norm(x)
    with trace() as calls:
        torch.testing.assert_close(accelerate(norm)(x), expected)
    assert [call.op for call in calls] == ["rms_norm"]


def test_a_warning_when_most_bytes_are_left_to_torch():
    with pytest.warns(UserWarning, match=r"only 2\d.\d% .* left to torch is mlp.experts: the experts' activation"):
        accelerate(tiny("Mixtral", intermediate_size=512, num_local_experts=8, hidden_act="relu"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        accelerate(tiny("Llama"))
        accelerate(tiny("Mixtral", intermediate_size=512, num_local_experts=8))


def test_a_warning_for_attention_that_has_no_interface():
    config = transformers.BloomConfig(vocab_size=96, hidden_size=128, n_head=2)
    with pytest.warns(UserWarning, match="BloomAttention does not use transformers' AttentionInterface"):
        accelerate(transformers.BloomForCausalLM(config).bfloat16())


def test_whole_models_get_the_ranges_of_least_error():
    layer = nn.Linear(512, 64).bfloat16()
    weight = layer.weight.detach().normal_().float()
    plain = Int4Weight.from_float(weight.bfloat16())
    errors = [(w.dequantize() - weight).square().sum() for w in (accelerate(layer, int4=True).weight, plain)]
    assert errors[0] < 0.95 * errors[1]


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_is_not_rounded(one_backend, options):
    import peft

    settings = peft.LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(tiny("Llama", device=one_backend.device), settings)
    adapter = {name: tensor.clone() for name, tensor in peft.get_peft_model_state_dict(model).items()}
    accelerate(model, int4=True)
    torch.testing.assert_close(peft.get_peft_model_state_dict(model), adapter, rtol=0, atol=0)
    with trace() as calls:
        output = model.generate(input_ids=torch.ones(1, 3, dtype=torch.int64, device=model.device), max_new_tokens=2)
    assert output.shape == (1, 5) and {"int4_gemm", "int8_gemm"} & {call.op for call in calls}
