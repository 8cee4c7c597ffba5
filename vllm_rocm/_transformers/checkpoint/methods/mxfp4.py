"""gpt-oss's `mxfp4` method, which quantizes the experts alone and stores each layer's in two tensors."""

from typing import Any

from torch import Tensor

from vllm_rocm._transformers.checkpoint.methods.layouts import Mxfp4Layout
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme, reads
from vllm_rocm._transformers.checkpoint.methods.settings import Settings
from vllm_rocm._weights.mxfp4 import MXFP4_SPEC
from vllm_rocm._weights.row_major import RowMajorWeight
from vllm_rocm._weights.spec import DENSE


@reads("mxfp4")
def read_mxfp4(settings: Settings) -> Scheme:
    settings.refuse_the_rest(["modules_to_not_convert"])
    return Scheme((Mxfp4Layout(),), lambda layer: MXFP4_SPEC if ".experts." in layer else DENSE)


def saved_settings(dense_layers: list[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": dense_layers}


def saved_tensors(projection: str, weight: RowMajorWeight, experts: int) -> dict[str, Tensor]:
    scales = weight.scales.unflatten(0, (experts, -1))
    return {f"{projection}_blocks": weight.codes.view(*scales.shape, -1), f"{projection}_scales": scales}
