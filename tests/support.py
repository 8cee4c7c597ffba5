"""Backends, guarded tensors and comparisons."""

import ctypes
import functools
import mmap
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tools.build.archs import AUDITED
from tools.build.toolchain import find_torch
from vllm_rocm import _ops, _plan
from vllm_rocm._runtime import cards, library

ROOT = Path(__file__).parents[1]
HALVES = [torch.float16, torch.bfloat16]
OPS = torch.ops._rocm_C
PRIVATE = torch.ops._vllm_rocm

needs_simulator = pytest.mark.skipif(library.TARGET != "sim", reason="needs the simulator build")
needs_gpu = pytest.mark.skipif(library.TARGET not in ("hip", "cuda"), reason="needs a GPU")
each_op = pytest.mark.parametrize("op", _ops.OPS, ids=lambda op: op.name)
each_half = pytest.mark.parametrize("dtype", HALVES, ids=["f16", "bf16"])


@dataclass(frozen=True)
class Backend:
    arch: _plan.Arch
    device: str

    @property
    def is_gfx10(self):
        return self.arch.generation == "rdna2"

    @property
    def flushes_subnormals(self):
        """MI200's dot2 and MFMA do. The simulator doesn't model that."""
        return self.arch.id == "gfx90a" and library.TARGET != "sim"

    def ints(self, *shape, dtype, bound=3):
        """Small integers: their sums are exact, so one lost or doubled term shows."""
        return torch.randint(-bound, bound + 1, shape, device=self.device).to(dtype)

    def randn(self, *shape, dtype):
        return torch.randn(*shape, device=self.device).to(dtype)

    def full(self, shape, value, dtype):
        return torch.full(shape, value, device=self.device, dtype=dtype)


def backends():
    if library.TARGET == "sim":
        return [Backend(cards.ARCHS[name], "cpu") for name in (*AUDITED, "sm_90")]
    if library.TARGET == "hip-host":
        return [Backend(cards.gpu(0).arch, "cpu")]
    if not torch.cuda.is_available():
        pytest.exit(f"this is a {library.TARGET} build and there is no GPU; build with VLLM_ROCM_TARGET=sim", 1)
    return [Backend(cards.gpu(0).arch, "cuda")]


def demanded(arch, *prefixes):
    return {demand.kernel for demand in _plan.demands(arch) if demand.kernel.startswith(prefixes)}


class Guards:
    """Puts tensors inside larger buffers of NaN, and checks afterwards that only their own elements changed."""

    MARGIN = 256  # Elements.

    def __init__(self):
        self._held = []

    def __call__(self, tensor, *, pad=0, offset=0, strides=None):
        if strides is None:
            padded = (*tensor.shape[:-1], tensor.shape[-1] + pad)
            strides = torch.empty(padded, device="meta").stride()
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        size = tensor.element_size()
        # All ones is NaN in every float type but e4m3fnuz.
        fill = 0x80 if tensor.dtype == torch.float8_e4m3fnuz else 0xFF
        raw = torch.full(
            ((max(extent, 0) + offset + 2 * self.MARGIN) * size,), fill, dtype=torch.uint8, device=tensor.device
        )
        view = raw.view(tensor.dtype).as_strided(tensor.shape, strides, self.MARGIN + offset)
        view.copy_(tensor)
        own = raw.as_strided((*tensor.shape, size), (*(size * s for s in strides), 1), (self.MARGIN + offset) * size)
        self._held.append((raw, own, fill))
        return view

    def check(self):
        for raw, own, fill in self._held:
            own.fill_(fill)
            assert (raw == fill).all(), "something was written outside a tensor"


def build_against_torch(source, output):
    folder = find_torch().folder
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-isystem{folder}/include"]
    subprocess.run(["c++", *flags, source, f"-L{folder}/lib", "-ltorch_cpu", "-lc10", "-o", output], check=True)
    return output


def before_unmapped_page(tensor):
    """A copy whose last byte is the last readable one. On a GPU, compute-sanitizer plays that part."""
    if tensor.is_cuda:
        return tensor.clone()
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.data_ptr() + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return raw[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def rows_far_apart(tensor):
    """A copy of a two-row matrix whose second row starts over 4 GiB, and 2^32 elements, after its first."""
    stride = 2**32 + 64
    return (
        torch.empty(stride + tensor.shape[1], dtype=tensor.dtype, device=tensor.device)
        .as_strided(tensor.shape, (stride, 1))
        .copy_(tensor)
    )


@contextmanager
def launching(*prefixes):
    """Fails unless the block launches one of our kernels, with a name that starts so if any is given."""
    with library.launches() as launches:
        yield launches
    assert any(launch.kernel.startswith(prefixes or "") for launch in launches), launches


@contextmanager
def refused(message, error=RuntimeError):
    """Fails unless the block raises before it launches anything."""
    with library.launches() as launches, pytest.raises(error, match=message):
        yield
    assert not launches


def product(x, w, bias=None):
    exact = x.double() @ w.double().T
    return exact if bias is None else exact + bias.double()


@functools.cache
def _sums_drift():
    """gfx11 silicon can be off in an fp32 sum's last bits when signs differ. Neither simulator nor emulator is."""
    return library.TARGET == "hip" and backends()[0].arch.generation == "rdna3"


def assert_exact(got, exact):
    torch.testing.assert_close(got, exact.to(got.dtype), rtol=0, atol=0, equal_nan=True)


def assert_sums(got, exact):
    """Exact sums of terms of 1/4 and up, so that a lost one shows even where sums drift."""
    if _sums_drift():
        low, high = ((exact.double() + drift).to(got.dtype) for drift in (-(2**-5), 2**-5))
        got = torch.where((low <= got) & (got <= high), exact.to(got.dtype), got)
    assert_exact(got, exact)


def assert_rounded(got, x, w, bias=None):
    """Half a unit in the output's last place, plus what fp32 sums of these terms may lose."""
    exact = product(x, w, bias)
    slack = exact.abs() * torch.finfo(got.dtype).eps / 2 + 2**-21 * product(x.abs(), w.abs()) + 2**-24
    assert got.shape == exact.shape
    assert ((got.double() - exact).abs() <= slack).all()


def run_python(code, *arguments, cwd=ROOT, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True, check=False
    )
