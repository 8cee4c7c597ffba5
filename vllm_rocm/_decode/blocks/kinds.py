"""The blocks that may take each of a layer's two places."""

from vllm_rocm._decode.blocks.attention import Attention, LatentAttention
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.blocks.indexed_attention import IndexedAttention
from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp

PagedMixer = Attention | IndexedAttention | LatentAttention
Mixer = PagedMixer | DeltaNet
Mlp = DenseMlp | MoeMlp
