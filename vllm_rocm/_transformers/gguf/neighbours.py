"""Finds the MXFP4 tensors that one launch multiplies together with tensors of other types."""

import re
from collections.abc import Iterable

from vllm_rocm._transformers.gguf.files import FLOAT_TYPES
from vllm_rocm._transformers.gguf.header import FileTensor

# Within a layer, one launch multiplies the tensors that one of these matches.
_LAUNCHES = (
    r"attn_(q|k|v|qkv|gate|q_a|kv_a_mqa)|ssm_(alpha|beta|ba)",
    r"ple_(key|value)",
    r"ffn_(gate|up)",
    r"ffn_(gate|up)_exps",
    r"ffn_(gate|up)_shexp",
)


def mxfp4_beside_others(tensors: Iterable[FileTensor]) -> set[str]:
    """The names of the MXFP4 tensors whose launch also has another quantized type."""
    launches = {tensor: _launch_of(tensor.name) for tensor in tensors if tensor.type not in FLOAT_TYPES}
    others = {launch for tensor, launch in launches.items() if tensor.type != "MXFP4"}
    return {tensor.name for tensor, launch in launches.items() if tensor.type == "MXFP4" and launch in others}


def _launch_of(name: str) -> str:
    for index, pattern in enumerate(_LAUNCHES):
        if match := re.fullmatch(rf"(blk\.\d+)\.(?:{pattern})\.weight", name):
            return f"{match[1]}.{index}"
    return name
