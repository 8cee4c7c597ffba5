"""The ways in which checkpoints store quantized weights. Each is one file, with a function that reads its settings."""

from vllm_rocm._transformers.checkpoint.methods.auto_round import read_auto_round
from vllm_rocm._transformers.checkpoint.methods.compressed_tensors import read_compressed_tensors
from vllm_rocm._transformers.checkpoint.methods.fp8 import read_fbgemm_fp8, read_fp8
from vllm_rocm._transformers.checkpoint.methods.gptq import read_awq, read_gptq
from vllm_rocm._transformers.checkpoint.methods.modelopt import read_modelopt
from vllm_rocm._transformers.checkpoint.methods.mxfp4 import read_mxfp4
from vllm_rocm._transformers.checkpoint.methods.quark import read_quark
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme
from vllm_rocm._transformers.checkpoint.methods.settings import Settings

_READERS = {
    "auto-round": read_auto_round,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fbgemm_fp8": read_fbgemm_fp8,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
    "quark": read_quark,
}


def scheme_of(entries: object) -> Scheme:
    settings = Settings("quantization_config", entries)
    method = settings.required_choice("quant_method", *_READERS)
    settings.choice("method", method)
    return _READERS[method](settings)
