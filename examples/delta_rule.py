"""A prompt and a decode step in one call of the gated delta rule. Without a GPU, set VLLM_ROCM_SIMULATE=gfx1030."""

import torch

import vllm_rocm

KEY_HEADS = 2
VALUE_HEADS = 4
HEAD = 128
TOKENS = 41
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")

q, k = torch.randn(2, TOKENS, KEY_HEADS, HEAD).half()
v = torch.randn(TOKENS, VALUE_HEADS, HEAD).half()
g = -0.1 * torch.rand(TOKENS, VALUE_HEADS)
beta = torch.rand(TOKENS, VALUE_HEADS)

# A new sequence of 40 tokens starts from zeros in slot 2. The one in slot 0 goes on by a token.
state = torch.zeros(3, VALUE_HEADS, HEAD, HEAD)
state[0].normal_()
cu_seqlens = torch.tensor([0, 40, TOKENS], dtype=torch.int32)
slots = torch.tensor([2, 0], dtype=torch.int32)

# fp32 has no kernel, so this call runs in torch.
exact = vllm_rocm.gated_delta_rule(q.float(), k.float(), v.float(), g, beta, state.clone(), cu_seqlens, slots)
with vllm_rocm.trace() as calls:
    out = vllm_rocm.gated_delta_rule(q, k, v, g, beta, state, cu_seqlens, slots)
print(f"Relative error: {(out - exact).norm() / exact.norm():.4f}")
print("Ops:", *(call.op for call in calls))
