"""One small call of each kernel family."""

from functools import partial

import torch

import vllm_rocm
from tests.paged import Batch
from tests.support import OPS


def mixed_calls(backend):
    bf16 = torch.bfloat16
    x, w = backend.randn(40, 8192, dtype=bf16), backend.randn(24, 8192, dtype=bf16)
    packed = vllm_rocm.Int4Weight.from_float(w, 32)
    x8, w8, one = x[:2].to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), backend.full((1,), 1, torch.float32)

    def fp8():
        out = x.new_empty(2, 24)
        OPS.wvSplitKQ(w8, x8, None, out, one, one, 1)
        return out

    paged = Batch(backend, [(70, 200), (1, 900)], (4, 1), 256).tensors()

    return [
        partial(vllm_rocm.paged_attention, *paged),
        *(partial(vllm_rocm.linear, x[:n], w) for n in (1, 4, 32)),
        partial(OPS.LLMM1, w, x[:1], 8),
        *(partial(vllm_rocm.int4_linear, x[:n], packed) for n in (1, 4, 16)),
        fp8,
        partial(vllm_rocm.rms_norm, x, w[0]),
        partial(vllm_rocm.gated_rms_norm, x[:, :769], x[:, 1:770]),
        lambda: vllm_rocm.fused_add_rms_norm(x.clone(), x.clone(), w[0])[0],
    ]
