"""The blocks that may take each of a layer's two places."""

from vllm_rocm._decode.blocks.attention import Attention, LatentAttention
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp

Mixer = Attention | LatentAttention | DeltaNet
Mlp = DenseMlp | MoeMlp
