import importlib.util
import logging
from types import SimpleNamespace

import pytest
import torch

import vllm_rocm
from tests.support import Backend
from tests.vllm.rocm_platform import ARCHS, pretend
from vllm_rocm._runtime import cards, library
from vllm_rocm._vllm import hooks, plugin

if library.TARGET != "sim":
    collect_ignore_glob = ["test_*.py"]
elif importlib.util.find_spec("vllm"):
    pretend(ARCHS[0])


@pytest.fixture(params=ARCHS)
def card(request):
    """vLLM and our kernels, both as one arch."""
    pretend(request.param)
    with vllm_rocm.simulate(request.param), torch.no_grad():
        yield Backend(cards.ARCHS[request.param], "cpu")


@pytest.fixture
def config(card):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

    with set_current_vllm_config(made := VllmConfig(device_config=DeviceConfig("cpu"))):
        yield made


@pytest.fixture
def start(card, monkeypatch):
    """Runs the entry point, and gives what it logged. Afterwards vLLM is as it was."""
    from vllm.model_executor import custom_op
    from vllm.model_executor.kernels import linear as kernels
    from vllm.platforms import PlatformEnum
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    from vllm_rocm._vllm import linear

    logged = []
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(f"{record.levelname} {record.getMessage()}")
    monkeypatch.setattr(hooks.logger, "handlers", [handler])
    hooks.logger.setLevel(logging.INFO)  # The engine would.
    monkeypatch.setattr(plugin, "_taken", [])
    monkeypatch.setattr(linear, "library", torch.library.Library("vllm", "IMPL"))
    monkeypatch.setitem(kernels._POSSIBLE_KERNELS, PlatformEnum.ROCM, [*kernels._POSSIBLE_KERNELS[PlatformEnum.ROCM]])
    plugin.register.cache_clear()

    def run(setting=""):
        monkeypatch.setenv("VLLM_ROCM_PLUGIN", setting)
        plugin.register()
        return logged

    yield run
    linear.library._destroy()
    custom_op.op_registry_oot.clear()
    AttentionBackendEnum.CUSTOM.clear_override()


@pytest.fixture(scope="session")
def one_rank():
    """vLLM's linear layers ask their tensor-parallel group for its size."""
    from vllm.distributed import parallel_state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel_state, "_TP", SimpleNamespace(rank_in_group=0, world_size=1))
        yield
