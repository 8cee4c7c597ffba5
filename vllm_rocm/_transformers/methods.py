"""Picks the reader of a checkpoint's quantization settings."""

from vllm_rocm._transformers.compressed_settings import read_compressed_tensors
from vllm_rocm._transformers.fp8_settings import read_fbgemm_fp8, read_fp8
from vllm_rocm._transformers.gptq_settings import read_awq, read_gptq
from vllm_rocm._transformers.layouts import Mxfp4Layout
from vllm_rocm._transformers.schemes import Scheme
from vllm_rocm._transformers.settings import Settings, word
from vllm_rocm._transformers.storage import DENSE, MXFP4


def _read_mxfp4(settings: Settings) -> Scheme:
    """gpt-oss's method, which quantizes the experts alone."""
    settings.refuse_the_rest(["modules_to_not_convert", "dequantize", "producer"])
    return Scheme((Mxfp4Layout(),), lambda layer: MXFP4 if ".experts." in layer else DENSE, needs_bf16=True)


_READERS = {
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "fbgemm_fp8": read_fbgemm_fp8,
    "mxfp4": _read_mxfp4,
}


def scheme_of(entries: object) -> Scheme:
    settings = Settings("quantization_config", entries)
    method = settings.get("quant_method")
    if word(method) not in _READERS:
        raise ValueError(f"quant_method is {method!r}, which is unsupported; expected {', '.join(_READERS)}")
    settings.choice("method", word(method))
    return _READERS[word(method)](settings)
