"""usage: python examples/generate.py MODEL [NEW_TOKENS]

Rounds a transformers model to 4 bits and generates with it. Without a GPU, set VLLM_ROCM_SIMULATE=gfx1030.
"""

import sys

import torch
import transformers

import vllm_rocm

if len(sys.argv) < 2:
    sys.exit(__doc__)
name = sys.argv[1]
new_tokens = int(sys.argv[2]) if len(sys.argv) > 2 else 64
device = "cuda" if torch.cuda.is_available() else "cpu"

tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
vllm_rocm.accelerate(model, int4=True)

with vllm_rocm.trace() as calls:
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    output = model.generate(**prompt, max_new_tokens=new_tokens)
print(tokenizer.decode(output[0]))
print("Ops:", *sorted({call.op for call in calls}))
