"""Which of vLLM's kernel classes count as written for AMD cards."""

import importlib
import pkgutil
import re

import pytest
import torch

pytest.importorskip("vllm")

from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe import experts, modular_kernel
from vllm.platforms import PlatformEnum

from tests.vllm import test_float_weights
from tests.vllm.features import TorchFp8Kernel
from vllm_rocm._vllm.hand_written import is_hand_written

# From reading each class of the tested releases. A new class that disagrees needs reading too.
HAND_WRITTEN = re.compile(r"Aiter|RDNA|Rdna|ROCmF|(PerTensor|RowWise|ChannelWise)Torch")
OUR_LISTS = ("KERNELS", "FP8_KERNELS", "FP8_BLOCK_KERNELS", "WFP8A16_KERNELS", "MXFP4_KERNELS")


def test_every_kernel_that_vllm_may_choose_on_rocm():
    found = [kernel for name in OUR_LISTS for kernel in getattr(kernels, f"_POSSIBLE_{name}")[PlatformEnum.ROCM]]
    for entry in pkgutil.iter_modules(experts.__path__):
        if re.search("aiter|rdna|triton|emulation|marlin|batched_moe", entry.name):
            members = vars(importlib.import_module(f"{experts.__name__}.{entry.name}")).values()
            found += [kind for kind in members if modular_kernel.FusedMoEExperts in getattr(kind, "__mro__", ())]
    verdicts = {kernel.__name__: is_hand_written(kernel) for kernel in found}
    assert {"AiterExperts", "TritonExperts", "RDNAHybridW4A16LinearKernel"} <= verdicts.keys()
    assert verdicts == {name: bool(HAND_WRITTEN.search(name)) for name in verdicts}


class AiterRdnaHipKernel(TorchFp8Kernel):
    """It dequantizes for the BLAS, whatever its name says."""


class TritonEmulationKernel(TorchFp8Kernel):
    def apply_weights(self, layer, x, bias=None):
        return self._product(layer, x, bias)

    def _product(self, layer, x, bias):
        return _custom_ops.wvSplitK(self.values(layer).to(x.dtype), x, 1, bias)


@pytest.mark.parametrize("card", ["gfx1151"], indirect=True)
@pytest.mark.parametrize(("kernel", "is_kept"), [(AiterRdnaHipKernel, False), (TritonEmulationKernel, True)])
def test_an_unknown_kernel_is_judged_by_what_it_calls(start, config, load, monkeypatch, kernel, is_kept):
    monkeypatch.setitem(kernels._POSSIBLE_WFP8A16_KERNELS, PlatformEnum.ROCM, [kernel])
    start()
    layer, _ = test_float_weights.loaded(config, "compressed_channel", torch.float16)
    lines = load(layer)
    assert ("took over fp8" in lines[-1]) != is_kept
    assert (f"where it has {kernel.__name__}" in lines[0]) == is_kept
