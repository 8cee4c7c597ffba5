"""The fused decoder routes as each family's own router does."""

import copy

import pytest
import torch

import vllm_rocm
from tests.generation import RETURN_ALL, assert_as_accurate, by_layer, fused, pair, prompt
from tests.models import tiny
from vllm_rocm._decode.blocks.projection import Residual
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.moe.router import ROUTE_TOKENS
from vllm_rocm._transformers.generate.fused_model import FusedModel

ROUTERS = {
    "qwen": ("Qwen3Moe", {"num_experts": 12, "norm_topk_prob": False}),
    "qwen renormalized": ("Qwen3Moe", {"num_experts": 12, "norm_topk_prob": True}),
    "mixtral": ("Mixtral", {"num_local_experts": 8}),
    "gpt-oss": ("GptOss", {"num_local_experts": 8, "num_experts_per_tok": 4}),
    "glm": ("Glm4Moe", {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}),
}


@pytest.mark.parametrize("case", ROUTERS)
def test_a_block_that_chooses_few_of_its_experts_is_stocks_in_fp32(one_backend, case):
    family, changes = ROUTERS[case]
    stock = tiny(family, torch.float16, one_backend.device, **changes)
    for name, tensor in stock.state_dict().items():
        if "mlp" in name and name.endswith("bias"):
            tensor.uniform_(-0.3, 0.3)
    mixture = FusedModel(vllm_rocm.accelerate(copy.deepcopy(stock))).decoder.layers[1].mlp
    layer = stock.float().model.layers[1]
    x = one_backend.randn(6, 128, dtype=torch.float16)
    branch = layer.mlp(layer.post_attention_layernorm(x.float())[None])
    exact = x + (branch[0] if isinstance(branch, tuple) else branch)[0]
    counters = new_counters(x.device)
    with vllm_rocm.trace() as calls:
        y = mixture(Residual(x), None, counters).x
    assert "torch" not in {call.op for call in calls}
    assert ((y - exact).norm(dim=1) <= 2e-3 * exact.norm(dim=1)).all()
    router = mixture.router, mixture.router_bias, None, *mixture.routing
    *_, ids = ROUTE_TOKENS(x, *mixture.norm, *router, counters, None, 1.0, None)
    assert len({tuple(row) for row in ids.tolist()}) > 1


@pytest.mark.parametrize("sequences", [1, 2])
def test_every_arch(backend, sequences):
    model, stock = pair("Glm4Moe", backend.device, torch.float16, num_hidden_layers=1, first_k_dense_replace=0)
    assert_as_accurate(fused(model, prompt(backend.device, sequences, 3), 3), stock)


def test_a_router_that_is_kept_in_fp32(one_backend):
    model, stock = pair("Glm4Moe", one_backend.device)
    model.model.layers[1].mlp.gate.float()
    assert_as_accurate(fused(model, prompt(one_backend.device)), stock)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_no_shared_expert(one_backend):
    model, stock = pair("Glm4Moe", one_backend.device, n_shared_experts=0)
    assert_as_accurate(fused(model, prompt(one_backend.device), 3), stock)


def _other_router(model):
    router = model.model.layers[0].mlp.gate
    router.__class__ = type("Router", (type(router),), {"forward": lambda self, x: super(type(self), self).forward(-x)})


CHANGES = {
    "has a forward hook": lambda model: model.model.layers[0].mlp.gate.register_forward_pre_hook(lambda _, x: -x[0]),
    "Router does not run transformers' own code": _other_router,
    "activation is not": lambda model: setattr(model.model.layers[1].mlp.experts, "act_fn", torch.nn.Tanh()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_block_takes_the_ordinary_path(one_backend, reason):
    model, stock = pair("Qwen3Moe", one_backend.device)
    fused(model, prompt(one_backend.device))
    for each in (model, stock):
        CHANGES[reason](each)
    with vllm_rocm.trace() as calls:
        output = model.generate(prompt(one_backend.device), max_new_tokens=4, **RETURN_ALL)
    assert reason in by_layer(calls)[0]
    assert_as_accurate(output, stock)


@pytest.mark.filterwarnings("ignore:vllm_rocm. only")
def test_experts_that_no_kernel_takes_go_layer_by_layer(one_backend):
    model, stock = pair("Qwen3Moe", one_backend.device, moe_intermediate_size=36)
    stock.set_experts_implementation("eager")
    model.set_experts_implementation("eager")
    with vllm_rocm.trace() as calls:
        output = model.generate(prompt(one_backend.device), max_new_tokens=3, **RETURN_ALL)
    assert "k = 36" in by_layer(calls)[0]
    assert_as_accurate(output, stock)
