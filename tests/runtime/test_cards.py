import threading
import warnings

import pytest
import torch

import vllm_rocm
from tests.support import needs_simulator, run_python
from vllm_rocm import linear, trace
from vllm_rocm._ops.gemm.dense import LINEAR
from vllm_rocm._runtime import cards, library
from vllm_rocm._runtime.errors import UnsupportedError

F16 = torch.float16


def test_each_device_gets_its_own_route_and_an_unbuilt_arch_warns_once(monkeypatch):
    # A stand-in driver, with indices that no real card has.
    driver = {100: ("gfx942", 304), 101: ("gfx1030", 72), 102: ("gfx1102", 0)}
    monkeypatch.setattr(library, "TARGET", "hip")
    monkeypatch.setattr(library, "query_device", driver.get)
    monkeypatch.setattr(library, "BUILD_NOTICES", ("gfx1102 was left out.",))
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    x = torch.ones(1, 64, dtype=F16)
    routes = [LINEAR.decide(cards.gpu(index), x, x, None).route for index in (100, 101)]
    assert [route.op for route in routes] == ["wvSplitK", "gemv_f16_rdna2"]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(2):
            with pytest.raises(UnsupportedError, match="not built for gfx1102"):
                cards.gpu(102)
    assert ["not built for gfx1102" in str(warning.message) for warning in warned] == [True]
    assert str(warned[0].message).endswith("gfx1102 was left out.")


@needs_simulator
def test_simulate_and_trace_nest_and_stay_in_their_thread():
    x = torch.ones(1, 64, dtype=F16)
    with trace() as outer, vllm_rocm.simulate("gfx942"):
        with pytest.raises(KeyError), vllm_rocm.simulate("GFX1030"), trace() as inner:
            linear(x, x)
            raise KeyError
        elsewhere = threading.Thread(target=linear, args=(x, x))
        elsewhere.start()
        elsewhere.join()
        linear(x, x)
    with trace() as after:
        linear(x, x)
    assert [[call.op for call in calls] for calls in (outer, inner, after)] == [
        ["gemv_f16_rdna2", "wvSplitK"],
        ["gemv_f16_rdna2"],
        ["torch"],
    ]
    with pytest.raises(ValueError, match="unknown arch 'gfx9'"), vllm_rocm.simulate("gfx9"):
        pass


@needs_simulator
def test_the_variable_simulates_for_every_thread():
    code = """
import torch, vllm_rocm
from concurrent.futures import ThreadPoolExecutor
x = torch.ones(1, 8).half()
print(ThreadPoolExecutor().submit(torch.ops._rocm_C.gemv_f16_rdna2, x, x, None).result().item())
"""
    assert run_python(code, VLLM_ROCM_SIMULATE="gfx1030").stdout == "8.0\n"
    assert "VLLM_ROCM_SIMULATE=nope: unknown arch" in run_python(code, VLLM_ROCM_SIMULATE="nope").stderr
