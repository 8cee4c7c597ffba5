"""On a GPU with a network, `from_pretrained` gives some layers kernels from the hub unless it is told not to."""

import sys
from types import ModuleType, SimpleNamespace

import kernels
import pytest

import vllm_rocm
from tests.generation import by_layer, fused_passes, prompt
from tests.models import tiny

SOURCE = """
import torch

calls = []

class RMSNorm(torch.nn.Module):
    def forward(self, hidden_states):
        calls.append("RMSNorm")
        return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)

class SiLU(torch.nn.Module):
    def forward(self, input):
        return torch.nn.functional.silu(input)

class rotary_pos_emb(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return type(self).forward(self, q, k, cos, sin, unsqueeze_dim)
"""


class Repository:
    def __init__(self, layer):
        self.layer = layer

    def load(self):
        return self.layer


@pytest.fixture
def kernelized(one_backend, monkeypatch, repo_id):
    """A model, and the list of calls that its kernels keep."""
    module = ModuleType("_layers_rocm_1a2b3c.layers")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    loaded = SimpleNamespace(module=ModuleType("_layers_rocm_1a2b3c"), repo_info=SimpleNamespace(repo_id=repo_id))
    monkeypatch.setattr(kernels, "get_loaded_kernels", lambda: [loaded])
    mapping = {name: {"cpu": Repository(getattr(module, name))} for name in ("RMSNorm", "SiLU", "rotary_pos_emb")}
    model = tiny("Llama")
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
    yield model.to(one_backend.device), module.calls
    model.reset_kernels()  # Every model of the family shares RoPE's function.


@pytest.mark.parametrize("repo_id", ["kernels-community/liger-kernels"])
def test_the_default_kernels_do_not_cost_the_fast_path(kernelized):
    model, their_calls = kernelized
    with vllm_rocm.trace() as calls:
        vllm_rocm.accelerate(model).generate(prompt(model.device), max_new_tokens=3)
    assert fused_passes(calls) and not by_layer(calls) and not their_calls


@pytest.mark.parametrize("repo_id", ["someone/their-own-norm"])
@pytest.mark.filterwarnings("ignore:vllm_rocm")
def test_a_kernel_that_the_user_chose_still_runs(kernelized):
    model, their_calls = kernelized
    with vllm_rocm.trace() as calls:
        vllm_rocm.accelerate(model).generate(prompt(model.device), max_new_tokens=3)
    assert by_layer(calls) and len(their_calls) == 3 * 5
