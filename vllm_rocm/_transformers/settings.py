"""What loading, `accelerate` and `generate` leave among a model's attributes."""

from torch import nn

KEPT_DECODER = "_vllm_rocm_decoder"  # From the last call of `generate`. It is neither copied nor pickled.
KEPT_MTP = "_vllm_rocm_mtp"  # Likewise. It outlives a decoder, since it takes longer to make.
KEPT_BY_GENERATE = KEPT_DECODER, KEPT_MTP
KV_CACHE = "_vllm_rocm_kv_cache"
IS_FROM_GGUF = "_vllm_rocm_is_from_gguf"

KV_CACHES = ("auto", "int8")


def has_int8_cache(model: nn.Module) -> bool:
    return vars(model).get(KV_CACHE) == "int8"


def require_kv_cache(function: str, kv_cache: object) -> None:
    if kv_cache not in (None, *KV_CACHES):
        raise ValueError(f'{function}: kv_cache is {kv_cache!r}; expected "int8", or "auto" for the model\'s dtype')


def forget_decoder(model: nn.Module) -> None:
    for name in KEPT_BY_GENERATE:
        vars(model).pop(name, None)


def forget_decoders(model: nn.Module) -> None:
    """A decoder holds the weights that it was made from, which may be about to be replaced."""
    for module in model.modules():
        forget_decoder(module)
