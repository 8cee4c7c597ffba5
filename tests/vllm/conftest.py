import copy
import functools
import importlib.util
import logging
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import vllm_rocm
from tests.support import Backend
from tests.vllm.rocm_platform import ARCHS, pretend
from vllm_rocm._runtime import cards, library

if library.TARGET != "sim":
    _ENGINES = "test_engine.py", "test_speculation.py", "test_flash_next_engine.py"
    collect_ignore = [path for path in Path(__file__).parent.glob("test_*.py") if path.name not in _ENGINES]
elif importlib.util.find_spec("vllm"):
    pretend(ARCHS[0])
    # These import Triton through torch's compiler, which must come after Triton was told to interpret.
    from vllm_rocm._vllm import hooks, plugin, raw_ops, report, self_check


@pytest.fixture(params=ARCHS)
def card(request):
    """vLLM and our kernels, both as one arch."""
    pretend(request.param)
    with vllm_rocm.simulate(request.param), torch.no_grad():
        yield Backend(cards.ARCHS[request.param], "cpu")


@pytest.fixture(scope="session")
def _model_config(tmp_path_factory):
    import transformers
    from vllm.config import ModelConfig
    from vllm.model_executor.models import registry

    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(folder))
        patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())  # It would import vLLM again.
        return ModelConfig(str(folder), dtype="float16", skip_tokenizer_init=True, max_model_len=256)


@pytest.fixture
def config(card, _model_config, _one_rank):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

    made = VllmConfig(device_config=DeviceConfig("cpu"))
    made.model_config = copy.copy(_model_config)
    with set_current_vllm_config(made):
        yield made


@pytest.fixture
def logged(monkeypatch):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    monkeypatch.setattr(report.logger, "handlers", [handler])
    monkeypatch.setattr(report, "_waiting", {})
    monkeypatch.setattr(report, "_said", set())
    report.logger.setLevel(logging.INFO)  # The engine would.
    return lines


@pytest.fixture
def load(config, logged):
    """Passes layers through the plugin's hook round vLLM's loaders, and gives what has been logged."""

    def run(*layers, dtype=torch.float16):
        load_model = plugin._watched(lambda vllm_config, model_config: torch.nn.Sequential(*layers))
        load_model(config, SimpleNamespace(dtype=dtype))
        return logged

    return run


@pytest.fixture
def start(config, logged, monkeypatch):
    """Runs the entry point. Afterwards vLLM is as it was."""
    from vllm.model_executor import custom_op
    from vllm.model_executor.kernels import linear as kernels
    from vllm.model_executor.layers import quantization
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.v1.attention import selector
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm_gguf_plugin import GGUFConfig

    from vllm_rocm._vllm.linear import dense

    def replace(owner, name, value):
        if owner is current_platform:  # Undoing a setattr would leave a bound method on the instance.
            monkeypatch.setitem(vars(owner), name, value)
        else:
            monkeypatch.setattr(owner, name, value)

    monkeypatch.setattr(hooks, "replace", replace)
    monkeypatch.setattr(plugin, "_state", plugin._State())
    monkeypatch.setattr(raw_ops, "published", [])
    monkeypatch.setattr(self_check.engine, "config", lambda: None)
    monkeypatch.setattr(dense, "library", torch.library.Library("vllm", "IMPL"))
    monkeypatch.setattr(quantization, "_CUSTOMIZED_METHOD_TO_QUANT_CONFIG", {})
    quantization.register_quantization_config("gguf")(GGUFConfig)  # As that plugin's entry point would.
    for lists in (value for name, value in vars(kernels).items() if name.startswith("_POSSIBLE")):
        monkeypatch.setitem(lists, PlatformEnum.ROCM, [*lists.get(PlatformEnum.ROCM, ())])
    plugin.register.cache_clear()

    def run(setting=""):
        monkeypatch.setenv("VLLM_ROCM_PLUGIN", setting)
        selector._cached_get_attn_backend.cache_clear()
        plugin.register()

    yield run
    dense.library._destroy()
    custom_op.op_registry_oot.clear()
    AttentionBackendEnum.CUSTOM.clear_override()


@pytest.fixture
def recheck(monkeypatch):
    """The checks through vLLM's layers run again in this test. The other tests keep their cached results."""
    monkeypatch.setattr(self_check, "_passes", functools.cache(self_check._passes.__wrapped__))


@pytest.fixture(scope="session")
def _one_rank():
    """vLLM's layers ask their groups of processes for their sizes."""
    from vllm.distributed import parallel_state

    with pytest.MonkeyPatch.context() as patch:
        for group in ("_TP", "_DP", "_PCP", "_EP"):
            patch.setattr(parallel_state, group, SimpleNamespace(rank_in_group=0, world_size=1, device="cpu"))
        parallel_state._EP.device_group = SimpleNamespace(size=lambda: 1)
        yield
