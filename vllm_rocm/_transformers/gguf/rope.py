"""A config's `rope_parameters`, from a file's keys and from its tensors of factors."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from vllm_rocm._transformers.gguf.header import FileTensor
from vllm_rocm._transformers.gguf.keys import Keys
from vllm_rocm._transformers.gguf.reading import small_vector
from vllm_rocm._transformers.gguf.sources import FileBlock

# Each divides the frequencies. They become part of the config.
_FREQS, _LONG, _SHORT = FACTOR_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_MAX_ROTATED = 1 << 12
_VAST = 1e20


def rope_parameters(keys: Keys, tensors: Mapping[str, FileTensor], rotated: int) -> dict[str, Any]:
    """`rotated` is how many of a head's values are turned."""
    if rotated % 2 or not 0 < rotated <= _MAX_ROTATED:
        raise ValueError(f"its RoPE turns {rotated} values of a head; expected an even number up to {_MAX_ROTATED}")
    theta = keys.positive("rope.freq_base", 10000.0)
    context = keys.size("context_length")
    original = keys.size("rope.scaling.original_context_length", context, least=0) or context
    factor = keys.number("rope.scaling.factor", 0) or keys.number("rope.scale_linear", 0) or 1.0
    kind = keys.text("rope.scaling.type", "linear")
    keys.ignore("rope.scaling.finetuned")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"its key {keys.prefix}rope.scaling.type is {kind!r}, which is unsupported")
    is_scaled = kind in ("linear", "yarn") and factor != 1
    factors = {name: small_vector(FileBlock(tensors), name, rotated // 2) for name in FACTOR_TENSORS if name in tensors}
    if factors and (is_scaled or factors.keys() not in ({_FREQS}, {_LONG, _SHORT})):
        raise ValueError(f"{min(factors)} is unsupported beside its other scalings of RoPE, or lacks its partner")
    scaling: dict[str, Any] = {"rope_type": "default"}
    if _LONG in factors:
        scaling = _longrope(factors[_SHORT], factors[_LONG], original, context)
        scaling["attention_factor"] = keys.positive("rope.scaling.attn_factor", 1.0)
    elif kind == "longrope":
        raise ValueError(f"its RoPE is longrope, and it has no tensor {_LONG}")
    elif factors:
        scaling = _llama3(factors[_FREQS], theta, context) or _longrope(
            factors[_FREQS], factors[_FREQS], context, context
        )
    elif is_scaled and kind == "yarn":
        scaling = _yarn(keys, factor, original)
    elif is_scaled:
        scaling = {"rope_type": "linear", "factor": factor}
    if not is_scaled or kind != "yarn":
        keys.ignore("rope.scaling.yarn_")
    if _LONG not in factors:
        keys.expect("rope.scaling.attn_factor", 1.0)
    return scaling | {"rope_theta": theta}


def proportional_rope(keys: Keys, tensors: Mapping[str, FileTensor], head: int) -> dict[str, Any]:
    """Only the first pairs of a head turn. The file stops the others with a vast factor."""
    factors = small_vector(FileBlock(tensors), _FREQS, head // 2)
    turning = factors.count(1)
    if any(factor < _VAST for factor in factors[turning:]):
        raise ValueError(f"{_FREQS} does more than stop the last pairs of a head, which is unsupported")
    share = rotated_share(2 * turning, head)
    return {"rope_type": "proportional", "rope_theta": keys.positive("rope.freq_base"), "partial_rotary_factor": share}


def rotated_share(rotated: int, head: int) -> float:
    """transformers rounds its product with the head's size down."""
    return (rotated if int(head * (rotated / head)) == rotated else rotated + 0.5) / head


def _longrope(short: list[float], long: list[float], original: int, context: int) -> dict[str, Any]:
    """It is the only kind in transformers that takes any factors."""
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": max(1.0, context / original),
        "attention_factor": 1.0,
        "original_max_position_embeddings": original,
    }


def _llama3(factors: list[float], theta: float, context: int) -> dict[str, Any] | None:
    """The published settings of Llama 3.1 and later, if they give these factors."""
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if max(factors) <= 1 or context <= _LLAMA3["original_max_position_embeddings"]:
        return None
    scaling = _LLAMA3 | {"rope_type": "llama3", "factor": max(factors)}
    rope = scaling | {"rope_theta": theta}
    config = LlamaConfig(head_dim=2 * len(factors), max_position_embeddings=context, rope_parameters=rope)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    expected = [theta ** (-index / len(factors)) / factor for index, factor in enumerate(factors)]
    return scaling if torch.allclose(scaled, scaled.new_tensor(expected), rtol=1e-5, atol=0) else None


def _yarn(keys: Keys, factor: float, original: int) -> dict[str, Any]:
    keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
    }
    # The converter puts a config's attention_factor here, or else its attn_factor, which transformers ignores. Configs
    # set that one to the inverse of YaRN's own factor.
    given = keys.number("rope.scaling.yarn_attn_factor", 0)
    if given and not math.isclose(given * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-4):
        scaling["attention_factor"] = given
    return scaling
