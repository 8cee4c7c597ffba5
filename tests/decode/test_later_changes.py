"""A change to an accelerated model gives stock's result, whenever it is made."""

import functools

import pytest
import torch
import transformers
from torch import nn

import vllm_rocm
from tests.generation import RETURN_ALL, by_layer, forced, fused_passes, pair, prompt
from vllm_rocm._transformers.generate import fused_model
from vllm_rocm._transformers.generate.describe.model import describe


def assert_close(logits, expected):
    logits, expected = torch.stack(logits), torch.stack(expected)
    assert ((logits - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()


class Streamer:
    def __init__(self, act):
        self.act = act

    def put(self, _):
        self.act()

    def end(self):
        pass


def meddling(caller, change):
    """The arguments of a `generate` that makes the change at the third call of a processor, criterion or streamer."""
    calls = iter(range(1000))

    def act():
        if next(calls) == 2:
            change()

    def criterion(ids, _):
        return act() or ids.new_zeros(len(ids), dtype=torch.bool)

    return {
        "processor": {"logits_processor": [lambda _, scores: act() or scores]},
        "criterion": {"stopping_criteria": [criterion]},
        "streamer": {"streamer": Streamer(act)},
        "prefix": {"prefix_allowed_tokens_fn": lambda *_: act() or list(range(96))},
    }[caller]


def scale(tensor):
    tensor.data = 3 * tensor.data


CHANGES = {
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 3 * output),
    "attribute": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
    "module": lambda model: setattr(model.model.layers[1].mlp, "act_fn", nn.ReLU()),
    "data": lambda model: scale(model.model.layers[0].mlp.up_proj.weight),
    "parameter": lambda model: setattr(model.model.norm, "weight", nn.Parameter(3 * model.model.norm.weight)),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "buffer's data": lambda model: model.model.rotary_emb.inv_freq.data.mul_(3),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("family", "caller"),
    [
        *(("Llama", each) for each in ("processor", "criterion", "prefix", "streamer")),
        ("Qwen3_5Text", "criterion"),
        ("Qwen3_5Text", "streamer"),
    ],
)
def test_a_change_during_the_call(one_backend, family, caller, change):
    model, stock = pair(family, one_backend.device, torch.float16)
    ids = prompt(one_backend.device)

    def generate(each):
        options = meddling(caller, lambda: CHANGES[change](each))
        # Both must be given the same tokens.
        only_one = transformers.SequenceBiasLogitsProcessor([[[5], 1e4]])
        options["logits_processor"] = [*options.get("logits_processor", ()), only_one]
        return each.generate(ids, max_new_tokens=6, **RETURN_ALL | options)

    with vllm_rocm.trace() as calls:
        output = generate(model)
    assert_close(output.logits, generate(stock).logits)
    assert fused_passes(calls) and bool(by_layer(calls)) == (change in ("hook", "module"))


@pytest.mark.parametrize(
    ("family", "layer", "name", "value"),
    [
        ("Qwen3Next", "linear_attn.norm", "activation", "sigmoid"),
        ("Gemma4Text", "self_attn.q_norm", "with_scale", False),
        ("Qwen3_5Text", "linear_attn", "num_k_heads", 1),
    ],
)
@pytest.mark.filterwarnings("ignore:vllm_rocm")
def test_an_attribute_that_is_set_after_accelerate(one_backend, family, layer, name, value):
    model, stock = pair(family, one_backend.device, torch.float16)
    for each in (model, stock):
        setattr(each.model.layers[0].get_submodule(layer), name, value)
    output = model.generate(prompt(one_backend.device), max_new_tokens=3, **RETURN_ALL)
    assert_close(output.logits, forced(stock, output).logits)


WRITES = {
    "data": lambda mask, value: mask.data[..., 2].fill_(value),
    "assignment": lambda mask, value: setattr(
        mask, "data", mask.index_fill(3, torch.tensor([2]).to(mask.device), value)
    ),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("attention", "value"), [("sdpa", False), ("eager", 4.0)])
def test_a_hook_that_writes_the_mask_through_data(one_backend, attention, value, write):
    model, stock = pair(device=one_backend.device, dtype=torch.float16, attn_implementation=attention)

    def hook(_, __, keywords):
        WRITES[write](keywords["attention_mask"], value)

    for each in (model, stock):
        each.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    ids = prompt(one_backend.device)
    mask = torch.tensor([[0, 1, 1, 1, 1, 1, 1]], device=ids.device)
    output = model.generate(ids, attention_mask=mask, max_new_tokens=3, **RETURN_ALL)
    assert_close(output.logits, forced(stock, output, attention_mask=mask).logits)


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return 2 * result if function is nn.functional.linear else result


class DoublingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is nn.functional.linear else result


def test_a_tensor_subclass_or_a_mode_is_not_bypassed(one_backend):
    x, weight = (torch.ones(rows, 64, dtype=torch.float16, device=one_backend.device) for rows in (1, 8))
    assert vllm_rocm.linear(x, Doubling(weight, requires_grad=False)).unique().tolist() == [128]
    with DoublingMode():
        assert vllm_rocm.linear(x, weight).unique().tolist() == [128]
    with torch.device(one_backend.device), vllm_rocm.trace() as calls:
        vllm_rocm.linear(x, weight)
    assert calls[0].op != "torch"


def test_the_fused_decoder_does_not_bypass_a_tensor_subclass(one_backend):
    model, stock = pair(device=one_backend.device, dtype=torch.float16)
    for each in (model, stock):
        each.lm_head.weight = Doubling(each.lm_head.weight.data, requires_grad=False)
    output = model.generate(prompt(one_backend.device), max_new_tokens=3, **RETURN_ALL)
    assert_close(output.logits, forced(stock, output).logits)


@pytest.mark.parametrize(
    ("reason", "family", "changes"),
    [
        ("top_k is 4", "DeepseekV3", {"n_group": 2}),
        ("top_groups is 0", "Glm4Moe", {"topk_group": 0}),
        ("turns no part", "Phi3", {"partial_rotary_factor": 0.0}),
        ("turns no part", "DeepseekV3", {"head_dim": 2}),
        ("no rows", "Llama", {"intermediate_size": 0}),
        ("softcap is -2.0", "Gemma2", {"attn_logit_softcapping": -2.0}),
    ],
)
@pytest.mark.filterwarnings("ignore:vllm_rocm", "ignore:Initializing zero-element")
def test_a_kernels_limit_is_not_met_in_mid_call(one_backend, reason, family, changes):
    model, stock = pair(family, one_backend.device, torch.float16, **changes)
    with vllm_rocm.trace() as calls:
        output = model.generate(prompt(one_backend.device), max_new_tokens=3, **RETURN_ALL)
    (given,) = by_layer(calls)
    assert reason in given
    assert_close(output.logits, forced(stock, output).logits)


def test_a_write_to_a_weight_that_latent_attention_absorbs(one_backend):
    outputs = []
    ids = prompt(one_backend.device)
    for each in pair("DeepseekV3", one_backend.device, torch.float16):
        options = meddling("criterion", functools.partial(each.model.layers[0].self_attn.kv_b_proj.weight.data.mul_, 2))
        only_one = transformers.SequenceBiasLogitsProcessor([[[5], 1e4]])
        outputs.append(each.generate(ids, max_new_tokens=6, logits_processor=[only_one], **RETURN_ALL | options))
    assert_close(*(output.logits for output in outputs))


def test_a_watch_does_not_inspect_an_unchanged_model_again(one_backend, monkeypatch):
    model, _ = pair("DeepseekV3", one_backend.device, torch.float16)
    inspections = []
    monkeypatch.setattr(fused_model, "describe", lambda *args: inspections.append(1) or describe(*args))
    model.generate(prompt(one_backend.device), max_new_tokens=6, **meddling("streamer", lambda: None))
    assert len(inspections) == 1


def test_a_transform_of_torch_func_passes_through_a_mask():
    ids = prompt("cpu")
    mask = torch.tensor([[0, 1, 1, 1, 1, 1, 1]])

    def gradient(model):
        def loss(embeddings):
            return model(inputs_embeds=embeddings, attention_mask=mask, use_cache=False).logits[0, -1].sum()

        return torch.func.grad(loss)(model.model.embed_tokens(ids))

    torch.testing.assert_close(*map(gradient, pair(dtype=torch.float32)))
