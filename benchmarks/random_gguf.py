"""Writes a GGUF file of a published model's shape, for timing. It has random blocks under small scales."""

import argparse
import functools
import itertools
import math
import random
import string
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from transformers.convert_slow_tokenizer import bytes_to_unicode

from benchmarks import whole_models

_ARCHITECTURES = {"llama": "llama", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
_SPREAD = 0.02  # Of the weights.
_POOL_BLOCKS = 65537

# Where a block's fp16 scale is, if not at its start. A minimum follows it in some types, and this ratio centres them.
_SCALE_PLACES = {Type.Q2_K: 80, Type.Q3_K: 108, Type.Q6_K: 208}
_MINIMUM_RATIOS = {Type.Q4_1: -7.5, Type.Q5_1: -15.5, Type.Q2_K: 1.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5}

# The counts of tensors in Qwen3.8-27B's UD-Q4_K_XL. DeltaNet's two small projections are 96 of its 110 in Q8_0, and
# its embeddings and its head are one each of Q4_K and Q6_K.
_UD_COUNTS = {
    Type.Q5_K: 191, Type.IQ4_XS: 70, Type.Q4_K: 68, Type.Q6_K: 55, Type.Q8_0: 14, Type.IQ4_NL: 6, Type.Q3_K: 3,
    Type.IQ3_S: 1,
}  # fmt: skip
# llama.cpp's choice for a row that is no multiple of 256.
_FOR_SHORT_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0, Type.Q8_0: Type.Q8_0}

_CONTROLS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Any = None  # A type, or the value of every element. The recipe chooses for None.


Recipe = Callable[[list[Entry], int], list[Any]]  # From the matrices and the number of layers, to their types.


def write_random_gguf(
    file: Path, config: Any, recipe: str = "Q4_K_M", *, mtp: bool = False, tokenizer: bool = False
) -> None:
    """`recipe` is one of RECIPES. Only a Qwen3.5 can have an MTP layer. The tokenizer has words of a few letters."""
    if mtp and not _is_hybrid(config):
        raise ValueError(f"a {config.model_type} model has no MTP layer")
    entries = _typed(list(_tensors(config, mtp)), RECIPES[recipe], config.num_hidden_layers)
    writer = gguf.GGUFWriter(file, _ARCHITECTURES[config.model_type])
    _add_settings(writer, config, mtp)
    if tokenizer:
        _add_tokenizer(writer, config.vocab_size)
    else:
        writer.add_tokenizer_model("no_vocab")
    for name, shape, kind in entries:
        stored = Type.F32 if isinstance(kind, float) else kind
        in_bytes = gguf.quant_shape_to_byte_shape(shape, stored)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for _, shape, kind in entries:
        is_constant = isinstance(kind, float)
        values: Any = np.full(shape, kind, np.float32) if is_constant else _RandomTensor(kind, shape, generator)
        writer.write_tensor_data(values)
    writer.close()


def random_blocks(kind: Any, shape: tuple[int, ...], generator: Any) -> Any:
    """The bytes of a tensor of any type, whose values are centred and have a spread near 0.02."""
    tensor = _RandomTensor(kind, shape, generator)
    return np.resize(tensor.period, tensor.byte_shape)


class _RandomTensor:
    """It repeats a run of blocks. The gguf package's writer takes it for an array, so it is never whole in memory."""

    def __init__(self, kind: Any, shape: tuple[int, ...], generator: Any) -> None:
        self.period = _pool(kind)[generator.integers(_POOL_BLOCKS // 2) :].ravel()
        self.byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        self.nbytes = math.prod(self.byte_shape)

    def tofile(self, stream: BinaryIO) -> None:
        for start in range(0, self.nbytes, len(self.period)):
            stream.write(self.period[: self.nbytes - start])


@functools.cache
def _pool(kind: Any) -> Any:
    generator = np.random.default_rng(int(kind))
    if kind in (Type.F32, Type.F16, Type.BF16):
        values = _SPREAD * generator.standard_normal((_POOL_BLOCKS, 64), np.float32)
        return gguf.quantize(values, kind).view(np.uint8)
    blocks = generator.integers(0, 256, (_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    sample = blocks[:256]
    _set_scales(kind, sample, np.ones((len(sample), 1)))
    scale = _SPREAD / gguf.dequantize(sample, kind).std()
    _set_scales(kind, blocks, scale * generator.choice([-1.0, 1.0], (_POOL_BLOCKS, 1)))
    return blocks


def _set_scales(kind: Any, blocks: Any, scales: Any) -> None:
    if kind == Type.MXFP4:  # The exponent of twice the scale.
        blocks[:, :1] = 128 + np.log2(abs(scales)).round()
    elif kind == Type.IQ1_M:  # The scale's nibbles are the top ones of the last four words.
        nibbles = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, -7::2] = blocks[:, -7::2] & 15 | nibbles << 4
    else:
        halves = (scales * ([1, _MINIMUM_RATIOS[kind]] if kind in _MINIMUM_RATIOS else [1])).astype(np.float16)
        start = _SCALE_PLACES.get(kind, 0)
        blocks[:, start : start + 2 * halves.shape[1]] = halves.view(np.uint8)


def _q4_k_m(matrices: list[Entry], layers: int) -> list[Any]:
    """Some weights get more bits in the first and the last eighth of the layers, and in every third between."""

    def is_wider(name: str) -> bool:
        _, layer, stem, *_ = name.split(".")
        index = int(layer)
        has_more = index < layers // 8 or index >= 7 * layers // 8 or (index - layers // 8) % 3 == 2
        return has_more and stem.startswith(("attn_v", "attn_qkv", "ffn_down"))

    return [Type.Q6_K if is_wider(entry.name) else Type.Q4_K for entry in matrices]


def _ud_q4_k_xl(matrices: list[Entry], layers: int) -> list[Any]:
    """The published counts, dealt out at random, so that layers which share an input mostly differ."""
    small = {entry.name for entry in matrices if ".ssm_alpha." in entry.name or ".ssm_beta." in entry.name}
    deck = [kind for kind, count in _UD_COUNTS.items() for _ in range(count)]
    count = len(matrices) - len(small)
    dealt = [deck[index * len(deck) // count] for index in range(count)]
    random.Random(0).shuffle(dealt)
    return [Type.Q8_0 if entry.name in small else dealt.pop() for entry in matrices]


RECIPES: dict[str, Recipe] = {"Q4_K_M": _q4_k_m, "UD-Q4_K_XL": _ud_q4_k_xl}


def _typed(entries: list[Entry], recipe: Recipe, layers: int) -> list[Entry]:
    kinds = iter(recipe([entry for entry in entries if entry.kind is None], layers))
    typed = (entry._replace(kind=next(kinds)) if entry.kind is None else entry for entry in entries)
    return [entry._replace(kind=_fitting(entry.kind, entry.shape[-1])) for entry in typed]


def _fitting(kind: Any, width: int) -> Any:
    fits = isinstance(kind, float) or width % gguf.GGML_QUANT_SIZES[kind][0] == 0
    return kind if fits else _FOR_SHORT_ROWS.get(kind, Type.IQ4_NL)


def _experts(config: Any) -> int:
    return getattr(config, "num_experts", 0)


def _width(config: Any) -> int:
    return config.moe_intermediate_size if _experts(config) else config.intermediate_size


def _is_hybrid(config: Any) -> bool:
    return hasattr(config, "linear_num_value_heads")


def _add_settings(writer: Any, config: Any, mtp: bool) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(131072)
    writer.add_block_count(config.num_hidden_layers + mtp)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(_width(config))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_dimension_count(config.head_dim // (4 if _is_hybrid(config) else 1))
    if mtp:
        writer.add_nextn_predict_layers(1)
    if _experts(config):
        writer.add_expert_count(_experts(config))
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(_width(config))
    if _is_hybrid(config):
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval([*config.layer_types, "full_attention"].index("full_attention") + 1)
    if _is_hybrid(config) and _experts(config):
        writer.add_expert_shared_feed_forward_length(_width(config))


def _add_tokenizer(writer: Any, size: int) -> None:
    """Every byte, then the shortest words of small letters, then the tokens of a chat."""
    single = list(bytes_to_unicode().values())
    count = size - len(single) - len(_CONTROLS)
    if count < 1:
        raise ValueError(f"a vocabulary of {size} is too small for a tokenizer")
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(2))
    words = list(map("".join, itertools.islice(itertools.chain.from_iterable(spellings), count)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*single, *words, *_CONTROLS])
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * (size - len(_CONTROLS)) + [gguf.TokenType.CONTROL] * len(_CONTROLS)
    )
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(size - len(_CONTROLS))
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_CHAT_TEMPLATE)


def _tensors(config: Any, mtp: bool) -> Iterator[Entry]:
    hidden = config.hidden_size
    layers = config.num_hidden_layers
    yield Entry("token_embd.weight", (config.vocab_size, hidden), Type.Q4_K)
    yield Entry("output_norm.weight", (hidden,), 1.0)
    yield Entry("output.weight", (config.vocab_size, hidden), Type.Q6_K)
    for index in range(layers + mtp):
        is_recurrent = _is_hybrid(config) and index < layers and config.layer_types[index] == "linear_attention"
        norms = "attn_norm", "post_attention_norm" if _is_hybrid(config) else "ffn_norm"
        entries = [Entry(f"{name}.weight", (hidden,), 1.0) for name in norms]
        entries += (_deltanet if is_recurrent else _attention)(config)
        entries += _mlp(config)
        if index == layers:
            entries.append(Entry("nextn.eh_proj.weight", (hidden, 2 * hidden)))
            entries += (Entry(f"nextn.{name}norm.weight", (hidden,), 1.0) for name in ("e", "h", "shared_head_"))
        yield from (entry._replace(name=f"blk.{index}.{entry.name}") for entry in entries)


def _attention(config: Any) -> Iterator[Entry]:
    hidden = config.hidden_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    yield Entry("attn_q.weight", (queries * (2 if _is_hybrid(config) else 1), hidden))
    yield Entry("attn_k.weight", (keys, hidden))
    yield Entry("attn_v.weight", (keys, hidden))
    yield Entry("attn_output.weight", (hidden, queries))
    if config.model_type != "llama":
        yield from (Entry(f"attn_{name}_norm.weight", (config.head_dim,), 1.0) for name in "qk")


def _deltanet(config: Any) -> Iterator[Entry]:
    hidden = config.hidden_size
    heads = config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    yield Entry("attn_qkv.weight", (channels, hidden))
    yield Entry("attn_gate.weight", (values, hidden))
    yield Entry("ssm_conv1d.weight", (channels, config.linear_conv_kernel_dim), Type.F32)
    yield Entry("ssm_alpha.weight", (heads, hidden))
    yield Entry("ssm_beta.weight", (heads, hidden))
    yield Entry("ssm_norm.weight", (config.linear_value_head_dim,), 1.0)
    yield Entry("ssm_out.weight", (hidden, values))
    yield Entry("ssm_dt.bias", (heads,), 0.0)
    yield Entry("ssm_a", (heads,), -0.1)


def _mlp(config: Any) -> Iterator[Entry]:
    hidden = config.hidden_size
    width = _width(config)
    stacks: dict[str, tuple[int, ...]] = {"_exps": (_experts(config),)} if _experts(config) else {"": ()}
    if _experts(config):
        yield Entry("ffn_gate_inp.weight", (_experts(config), hidden), Type.F32)
    if _experts(config) and _is_hybrid(config):
        stacks["_shexp"] = ()
        yield Entry("ffn_gate_inp_shexp.weight", (hidden,), Type.F32)
    for suffix, count in stacks.items():
        yield Entry(f"ffn_gate{suffix}.weight", (*count, width, hidden))
        yield Entry(f"ffn_up{suffix}.weight", (*count, width, hidden))
        yield Entry(f"ffn_down{suffix}.weight", (*count, hidden, width))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_gguf", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("shape", choices=whole_models.MODELS)
    parser.add_argument("recipe", choices=RECIPES, nargs="?", default="Q4_K_M")
    parser.add_argument("--layers", type=int, help="instead of the published number")
    parser.add_argument("--mtp", action="store_true", help="add an MTP layer, to a Qwen3.5")
    parser.add_argument("--tokenizer", action="store_true", help="add a tokenizer and a chat template")
    given = parser.parse_args()
    if given.layers is not None and given.layers < 1:
        parser.error("--layers must be at least 1")
    config = whole_models.config_of(given.shape, given.layers or whole_models.MODELS[given.shape])
    try:
        write_random_gguf(given.file, config, given.recipe, mtp=given.mtp, tokenizer=given.tokenizer)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
