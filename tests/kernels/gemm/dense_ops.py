"""The dense ops behind one calling convention, with the contract's limits written out afresh."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.support import HALVES, OPS


@dataclass(frozen=True)
class Op:
    name: str
    call: Callable
    max_n: int
    dtypes: tuple = tuple(HALVES)
    has_bias: bool = True
    k_multiple: int = 8
    m_multiple: int = 1

    def __call__(self, x, w, bias=None):
        return self.call(x, w, bias)

    def takes(self, backend, dtype, n, m, k, bias=False):
        if (self.name == "wvSplitK" and backend.is_gfx10) or (
            self.name == "wvSplitKrc" and not backend.arch.has_matrix
        ):
            return False
        fits = n <= self.max_n and k % self.k_multiple == 0 and m % self.m_multiple == 0
        return fits and dtype in self.dtypes and (self.has_bias or not bias)


F16 = (torch.float16,)
DENSE_OPS = [
    Op("LLMM1", lambda x, w, _: OPS.LLMM1(w, x, 4), 1, has_bias=False),
    Op("wvSplitK", lambda x, w, bias: OPS.wvSplitK(w, x, bias, 64), 5),
    Op("wvSplitKrc", lambda x, w, bias: OPS.wvSplitKrc(x, w, bias, 64), 128),
    Op("gemv_f16_rdna2", OPS.gemv_f16_rdna2, 32, F16),
    Op("rdna_gemm_smallm", lambda x, w, _: OPS.rdna_gemm_smallm(x, w), 32, F16, False, 32, 4),
    Op("skinny_gemm", OPS.skinny_gemm, 128),
]


def ops_for(backend, dtype, n, m, k, bias=False):
    return [op for op in DENSE_OPS if op.takes(backend, dtype, n, m, k, bias)]
