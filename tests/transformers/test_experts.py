"""`accelerate` on the models that use transformers' ExpertsInterface."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tests.kernels.moe.layers import PRODUCTS
from tests.models import error, tiny
from tests.support import assert_exact, launching
from vllm_rocm import Int4Weight, accelerate, trace
from vllm_rocm._transformers.coverage import parts_of
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights

ALL_CHOSEN = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "Qwen3Moe": {},
    "Mixtral": {},
    "GptOss": {},
    "Glm4Moe": {"first_k_dense_replace": 0},
    "Qwen2Moe": ALL_CHOSEN | {"shared_expert_intermediate_size": 32, "hidden_act": "gelu_pytorch_tanh"},
    "Phimoe": {"num_local_experts": 2},
}


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 10, device=model.device)[None]).logits


def experts_of(model):
    return model.model.layers[1].mlp.experts


@pytest.mark.parametrize("int4", [False, True], ids=["dense", "int4"])
@pytest.mark.parametrize("family", MODELS)
def test_experts_run_on_moe_and_routers_stay_dense(one_backend, family, int4):
    stock = tiny(family, torch.float16, one_backend.device, **MODELS[family])
    for name, parameter in stock.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_()
    model = accelerate(copy.deepcopy(stock), int4=int4)
    with trace() as calls, launching("int4_" if int4 else "expert_"):
        ours = logits(model)
    assert [call.op for call in calls].count("moe") == 2
    weights = quantized_weights(model)
    assert sum(".experts." in name for name in weights) == 4 * int4
    assert not [name for name in weights if name.endswith(("gate", "router"))]
    for name, weight in weights.items():
        Slot.named(stock, name).install_dense(weight.dequantize().half())
    exact = logits(copy.deepcopy(stock).float())
    assert error(ours, exact) <= 1.5 * error(logits(stock), exact)


def test_int4_keeps_each_experts_rows_in_their_place():
    stock = tiny("GptOss")
    weight = experts_of(accelerate(copy.deepcopy(stock), int4=True)).gate_up_proj
    rows = experts_of(stock).gate_up_proj.mT.flatten(0, 1)
    assert isinstance(weight, Int4Weight) and (weight.dequantize() - rows).norm() < 0.12 * rows.norm()


def test_a_transposed_parameter_keeps_its_shape_and_values_and_saves_as_it_did(tmp_path):
    model = tiny("GptOss")
    before = copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path / "before")
    accelerate(model).save_pretrained(tmp_path / "after")
    assert experts_of(model).gate_up_proj.stride(1) == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for path in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("int4", [False, True], ids=["dense", "int4"])
def test_copies_pickles_states_and_compiled_modules_agree(one_backend, int4):
    model = accelerate(tiny("GptOss", device=one_backend.device), int4=int4)
    other = accelerate(tiny("GptOss", device=one_backend.device), int4=int4)
    other.load_state_dict(model.state_dict())
    for same in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), accelerate(model, int4=int4)):
        with launching(*PRODUCTS):
            assert_exact(logits(same), logits(model))
    experts = experts_of(model)
    x = one_backend.randn(3, 128, dtype=torch.bfloat16)
    ids = torch.tensor([[0, 1], [1, 2], [2, 2]], device=x.device)  # transformers skips the id that follows the last.
    torch.compiler.reset()
    with launching(*PRODUCTS):
        compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")(x, ids, x[:, :2])
    assert_exact(compiled, experts(x, routing_weights=x[:, :2], router_indices=ids))
    assert not compiled[2].any()


def test_gradients_and_tensors_off_the_card_take_transformers_own_code():
    stock = tiny("Qwen3Moe")
    ours = experts_of(accelerate(copy.deepcopy(stock))).requires_grad_()
    arguments = torch.randn(4, 128).bfloat16(), torch.randint(3, (4, 2)), torch.rand(4, 2).bfloat16()
    with trace() as calls:
        y = ours(*arguments)
    assert [call.op for call in calls] == ["torch"] and y.requires_grad
    assert_exact(y.detach(), experts_of(stock).requires_grad_()(*arguments).detach())


@pytest.mark.parametrize(
    ("family", "changes"), [("Mixtral", {"hidden_act": "gelu"}), ("Mixtral", {"hidden_act": "relu"}), ("GptOss", {})]
)
def test_another_activation_stays_transformers_own_and_dense(one_backend, family, changes):
    stock = tiny(family, device=one_backend.device, num_local_experts=8, intermediate_size=512, **changes)
    for layer in stock.model.layers:
        layer.mlp.experts.limit = 100.0
    with pytest.warns(UserWarning, match="mlp.experts: the experts' activation is not"):
        model = accelerate(stock, int4=True)
    with trace() as calls:
        logits(model)
    assert "moe" not in {call.op for call in calls} and isinstance(experts_of(model).down_proj, nn.Parameter)


def _own_implementation(model, monkeypatch):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "mine", lambda _, x, *rest: 2 * x)
    model.set_experts_implementation("mine")


LATER_CHANGES = {
    "an implementation": _own_implementation,
    "a number": lambda model, _: setattr(experts_of(model), "limit", 0.1),
    "the gate": lambda model, _: setattr(experts_of(model), "_apply_gate", lambda both: both[..., ::2].tanh()),
}


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_later_change_is_honoured(one_backend, monkeypatch, change):
    stock = tiny("GptOss", device=one_backend.device)
    dense, int4 = (accelerate(copy.deepcopy(stock), int4=int4) for int4 in (False, True))
    for name, weight in quantized_weights(int4).items():
        for model in (stock, dense):
            if "experts" in name:
                model.get_parameter(name).data.mT.copy_(weight.dequantize().view_as(model.get_parameter(name).mT))
    for model in (stock, dense, int4):
        LATER_CHANGES[change](model, monkeypatch)
    arguments = one_backend.randn(4, 128, dtype=torch.bfloat16), one_backend.ints(4, 2, dtype=torch.int64).abs() % 2
    arguments = *arguments, arguments[0][:, :2]
    with trace() as calls:
        assert_exact(experts_of(dense)(*arguments), experts_of(stock)(*arguments))
        torch.testing.assert_close(experts_of(int4)(*arguments), experts_of(stock)(*arguments))
    assert [call.op for call in calls] == ["torch", "torch"]
    assert experts_of(int4).is_quantized()


def test_a_hook_on_every_module_sees_the_activation_of_quantized_experts(one_backend):
    model = accelerate(tiny("Qwen3Moe", device=one_backend.device), int4=True)
    seen = []
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: seen.append(module))
    model.generate(torch.tensor([[3, 4]], device=one_backend.device), max_new_tokens=1)
    assert seen.count(experts_of(model)) == 1 and experts_of(model).act_fn in seen


def test_experts_that_are_tied_or_computed_stay_dense():
    model = accelerate(tiny("Mixtral"))
    first, second = (layer.mlp.experts for layer in model.model.layers)
    second.gate_up_proj = first.gate_up_proj
    nn.utils.parametrize.register_parametrization(second, "down_proj", nn.Tanh())
    names = [name for name in quantized_weights(accelerate(model, int4=True)) if "experts" in name]
    assert names == ["model.layers.0.mlp.experts.down_proj"] and second.gate_up_proj is first.gate_up_proj


def test_experts_that_were_pruned_after_accelerate_are_quantized_as_they_now_are():
    stock = tiny("Mixtral", num_local_experts=4)
    models = accelerate(copy.deepcopy(stock)), stock
    for model in models:
        experts = experts_of(model)
        experts.gate_up_proj = nn.Parameter(experts.gate_up_proj[:2, :128].clone())
        experts.down_proj = nn.Parameter(experts.down_proj[:2, :, :64].clone())
        accelerate(model, int4=True)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert Slot(experts_of(models[0]), "down_proj").shape == (256, 64)


@pytest.mark.filterwarnings("ignore:vllm_rocm. only")
@pytest.mark.parametrize("cause", ["gradients", "float32", "a width", "a stride", "a bias"])
def test_a_compiled_call_that_no_kernel_takes_is_transformers_own(cause):
    """Our reference reads the ids on the host, which neither a whole graph nor a captured one can do."""
    dtype = torch.float32 if cause == "float32" else torch.bfloat16
    stock = tiny("GptOss", dtype, intermediate_size=36 if cause == "a width" else 32)
    stock.set_experts_implementation("batched_mm")
    ours = experts_of(accelerate(copy.deepcopy(stock)))
    if cause == "a stride":
        ours.down_proj.data = ours.down_proj.contiguous()
    for experts in (ours, experts_of(stock)) if cause == "a bias" else ():
        experts.down_proj_bias.data = experts.down_proj_bias.float()
    x = torch.randn(4, 128, dtype=dtype, requires_grad=cause == "gradients")
    arguments = x, torch.randint(2, (4, 2)), torch.rand(4, 2, dtype=dtype)
    graphs = []
    torch.compiler.reset()
    y = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)(*arguments)
    assert "vllm_rocm" not in graphs[0]
    torch.testing.assert_close(y, experts_of(stock)(*arguments), rtol=0.02, atol=0.02)


def test_a_top_k_for_each_layer_counts_the_chosen_experts():
    config = transformers.HunYuanMoEV1Config(num_hidden_layers=2, num_experts=64, moe_topk=[8, 8], head_dim=128)
    with torch.device("meta"):
        model = accelerate(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16))
    assert [part.layer.top_k for part in parts_of(model) if part.name.endswith("experts")] == [8, 8]


def test_experts_that_we_transpose_avoid_gfx11s_colliding_stride(backend):
    stock = tiny("GptOss", torch.bfloat16, backend.device, hidden_size=1024, num_hidden_layers=1)
    model = accelerate(copy.deepcopy(stock))
    rows = model.model.layers[0].mlp.experts.gate_up_proj.mT
    assert rows.stride()[1:] == (1088 if backend.arch.generation == "rdna3" else 1024, 1)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0, check_device=False)
