"""One layer of 4-bit experts, from the router's logits to the result. Without a GPU, set VLLM_ROCM_SIMULATE=gfx1030."""

import torch

import vllm_rocm

EXPERTS = 8
HIDDEN = 256
WIDTH = 128
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")

# A quantized weight holds each expert's rows in turn. In gate_up, an expert's gate comes first.
gate_up = vllm_rocm.Int4Weight.from_float(torch.randn(EXPERTS * 2 * WIDTH, HIDDEN).half() / 16)
down = vllm_rocm.Int4Weight.from_float(torch.randn(EXPERTS * HIDDEN, WIDTH).half() / 16)
x = torch.randn(4, HIDDEN).half()
logits = torch.randn(4, EXPERTS)

with vllm_rocm.trace() as calls:
    weights, ids = vllm_rocm.select_experts(logits, top_k=2)
    y = vllm_rocm.moe(x, gate_up, down, weights, ids)

# fp32 has no kernel, so this call runs in torch.
exact = vllm_rocm.moe(x.float(), gate_up, down, weights, ids)
print(f"Relative error: {(y - exact).norm() / exact.norm():.4f}")
print("Ops:", *(call.op for call in calls))
