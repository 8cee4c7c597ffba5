"""Which format `int4` and `quantize` give each weight."""

import copy
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoints import edit_tensors, write_checkpoint
from tests.cli.test_commands import run
from tests.every_family import logits_of
from tests.generation import assert_as_accurate, fused, prompt
from tests.models import tiny
from tests.support import assert_exact
from vllm_rocm import accelerate, load_quantized, trace
from vllm_rocm._transformers.coverage import short_name
from vllm_rocm._transformers.layers.recipes import Options, choose_formats
from vllm_rocm._transformers.layers.rounding import round_weight
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights
from vllm_rocm._weights.row_major import FORMATS
from vllm_rocm._weights.spec import WeightSpec

QKV = {"q_proj", "k_proj", "v_proj"}
DELTANET_INPUTS = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"}


def sizes(hidden, layers, heads, kv_heads, head, vocabulary, **others):
    names = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"
    return (
        dict(zip(names, (hidden, layers, heads, kv_heads, head, vocabulary), strict=True), tie_word_embeddings=False)
        | others
    )


# The family, its sizes, the bytes of the tensors of its Q4_K_M file, and the layers that get 8 bits.
PUBLISHED = {
    "SmolLM2-135M": (
        "Llama",
        sizes(576, 30, 9, 3, 64, 49152, intermediate_size=1536, tie_word_embeddings=True),
        103_668_480,
        QKV | {"down_proj"},
    ),
    "Granite-3.1-1B": (
        "GraniteMoe",
        sizes(1024, 24, 16, 8, 64, 49155, intermediate_size=512, num_local_experts=32, tie_word_embeddings=True),
        820_107_736,
        QKV | {"o_proj"},
    ),
    "Llama-3-8B": ("Llama", sizes(4096, 32, 32, 8, 128, 128256, intermediate_size=14336), 4_912_898_048, {"lm_head"}),
    "Qwen3.5-27B": (
        "Qwen3_5Text",
        sizes(5120, 64, 24, 4, 256, 248320, intermediate_size=17408, linear_num_value_heads=48),
        16_536_406_016,
        {"lm_head"},
    ),
    "Qwen3-30B-A3B": (
        "Qwen3Moe",
        sizes(2048, 48, 32, 4, 128, 151936, moe_intermediate_size=768, num_experts=128),
        18_550_716_416,
        QKV | {"o_proj", "lm_head"},
    ),
    "Qwen3.5-35B-A3B": (
        "Qwen3_5MoeText",
        sizes(
            2048,
            40,
            16,
            2,
            256,
            248320,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
            num_experts=256,
        ),
        21_155_768_832,
        QKV | DELTANET_INPUTS | {"o_proj", "out_proj", "lm_head"},
    ),
}


def stored_bytes(model, formats):
    """As a checkpoint holds it, with what stays dense in 16 bits."""
    total = 2 * sum(parameter.numel() for parameter in model.parameters())
    for name, spec in formats.layers.items():
        m, k = Slot.named(model, name).shape
        total += (m * (k + 2) if spec.format == "int8" else m * k // 2 + 2.5 * m * k / spec.group_size) - 2 * m * k
    return total - math.prod(Slot.named(model, formats.table[0]).shape)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_default_is_within_a_twentieth_of_q4_k_ms_size(name):
    family, settings, q4_k_m, in_8_bits = PUBLISHED[name]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**settings))
    formats = choose_formats(model, Options())
    assert {layer.rpartition(".")[2] for layer, spec in formats.layers.items() if spec.format == "int8"} == in_8_bits
    assert stored_bytes(model, formats) <= 1.05 * q4_k_m


def formats_in(model):
    """With the size of an integer format's groups."""
    tilings = {short_name(name): weight._packed().tiling for name, weight in quantized_weights(model).items()}
    names = {layer: FORMATS[tiling.format].name for layer, tiling in tilings.items()}
    return {layer: name if name == "fp8" else f"{name}/{tilings[layer].group_size}" for layer, name in names.items()}


def dequantized_twin(model, stock):
    for name, weight in quantized_weights(model).items():
        Slot.named(stock, name).install_dense(weight._packed().dequantize(stock.dtype))
    return stock


def test_the_size_that_is_counted_is_that_of_the_file(tmp_path):
    model = tiny("Qwen3Moe")
    counted = stored_bytes(model, choose_formats(model, Options()))
    accelerate(model, int4=True).save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert sum(tensor.nbytes for name, tensor in saved.items() if not name.endswith("_shape")) == counted


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Gemma3Text", "GptOss", "Qwen3_5MoeText", "DeepseekV3"])
def test_the_fused_decoder_takes_the_default(one_backend, family, tied):
    stock = tiny(family, device=one_backend.device, tie_word_embeddings=tied)
    model = accelerate(copy.deepcopy(stock), int4=True)
    formats = formats_in(model)
    assert (formats["embed_tokens"], formats["lm_head"]) == ("fp8", "fp8" if tied else "int8/128")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_as_accurate(fused(model, prompt(one_backend.device), 3), dequantized_twin(model, stock))


@pytest.mark.parametrize(("int4", "o_proj", "down_proj"), [(32, 32, 32), (128, 128, 64), (1024, 256, 64)])
def test_a_number_puts_every_layer_in_four_bits(int4, o_proj, down_proj):
    for tied in (False, True):
        formats = formats_in(accelerate(tiny("Llama", intermediate_size=192, tie_word_embeddings=tied), int4=int4))
        assert formats["self_attn.o_proj"] == f"int4/{o_proj}" and formats["mlp.down_proj"] == f"int4/{down_proj}"
        assert formats.pop("embed_tokens", None) == ("fp8" if tied else None)
        assert formats.pop("lm_head") == ("fp8" if tied else f"int4/{min(int4, 128)}")
        assert all(format.startswith("int4") for format in formats.values())


@pytest.mark.parametrize("int4", [4, 48, -1, 128.0, "128"])
def test_another_value_is_refused(int4):
    model = tiny("Llama")
    with pytest.raises(ValueError, match=f"int4 is {int4!r}; expected"):
        accelerate(model, int4=int4)
    assert not quantized_weights(model)


@pytest.mark.filterwarnings("error")
def test_a_second_call_changes_nothing_and_says_nothing():
    model = accelerate(tiny("Llama", tie_word_embeddings=True), int4=True)
    weights = quantized_weights(model)
    assert quantized_weights(accelerate(model, int4=True)) == weights


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e4])
def test_int8_is_within_half_a_step(dtype, size):
    matrix = (torch.randn(24, 96).clamp(-4, 4) * size).to(dtype)
    matrix[3] = 0
    for group_size in (-1, 32):
        values = round_weight(matrix, WeightSpec("int8", group_size)).dequantize()
        groups, errors = (each.unflatten(1, (-1, group_size % 97)).abs().amax(2) for each in (matrix, values - matrix))
        assert (errors <= groups.float() / 255 * 1.01).all()


@pytest.mark.parametrize(
    ("factor", "tied", "stays"), [(0.1, False, False), (0.1, True, True), (0.03, False, True), (1e4, False, True)]
)
def test_a_table_that_fp8_would_damage_stays_dense_with_a_warning(recwarn, factor, tied, stays):
    model = tiny("Llama", tie_word_embeddings=tied)
    model.model.embed_tokens.weight *= factor
    accelerate(model, int4=True)
    assert isinstance(model.model.embed_tokens.weight, torch.Tensor) == stays
    assert any("embed_tokens stays dense" in str(warning.message) for warning in recwarn) == stays


@pytest.mark.parametrize("family", ["Olmo", "Llama"])
def test_the_model_keeps_its_dtype(family):
    """OLMo's norms have no weights, and some families keep theirs in fp32."""
    model = tiny(family)
    model.model.layers[0].input_layernorm.float()
    with pytest.warns(UserWarning, match="embed_tokens stays dense"):
        accelerate(model, int4=True)
    assert (model.dtype, model.device.type) == (torch.bfloat16, "cpu")


@pytest.mark.parametrize("tied", [False, True])
def test_other_readers_take_the_table_for_a_dense_one(tmp_path, tied):
    tiny("Llama", tie_word_embeddings=tied).save_pretrained(tmp_path / "dense")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    model = accelerate(copy.deepcopy(stock), int4=True)
    model.save_pretrained(tmp_path)
    saved = {name: each.dtype for name, each in load_file(tmp_path / "model.safetensors").items() if "embed" in name}
    assert saved == {"model.embed_tokens.weight": torch.float8_e4m3fn}
    loaded = load_quantized(tmp_path)
    assert (
        formats_in(loaded) == formats_in(model) and (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_exact(logits_of(theirs), logits_of(dequantized_twin(model, stock)))


def test_another_writers_table_without_a_scale_is_refused(tmp_path):
    write_checkpoint(tmp_path, "compressed_symmetric")
    edit_tensors(tmp_path, {"model.embed_tokens.weight": torch.ones(96, 128).to(torch.float8_e4m3fn)})
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is quantized"):
        load_quantized(tmp_path)


def quantized(tmp_path, *flags, family="Llama", **changes):
    tiny(family, **changes).save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", "--out", tmp_path / "out", *flags)
    return formats_in(load_quantized(tmp_path / "out"))


def test_quantize_with_a_group_size_is_int4_with_that(tmp_path):
    formats = quantized(tmp_path, "--group-size", 64, tie_word_embeddings=True)
    assert formats == formats_in(accelerate(tiny("Llama", tie_word_embeddings=True), int4=64))


@pytest.mark.parametrize(("flags", "group_size"), [((), 128), (("--group-size", 64), 64)])
def test_quantize_to_8_bits(tmp_path, flags, group_size):
    formats = quantized(tmp_path, "--bits", 8, *flags, family="Qwen3Moe", tie_word_embeddings=True)
    assert formats.pop("mlp.experts.down_proj") == "int8/32" and "lm_head" not in formats
    assert set(formats.values()) == {f"int8/{group_size}"}


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        (["lm_head"], {"lm_head", "embed_tokens"}),
        (["embed_tokens", "mlp"], {"lm_head", "embed_tokens", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}),
        (["model.layers.*.[qkv]_proj"], {f"self_attn.{name}" for name in QKV}),
    ],
)
def test_quantize_keeps_what_it_is_told_to(tmp_path, patterns, kept):
    flags = [each for pattern in patterns for each in ("--keep", pattern)]
    everything = formats_in(accelerate(tiny("Llama", tie_word_embeddings=True), int4=True))
    assert everything.keys() - quantized(tmp_path, *flags, tie_word_embeddings=True).keys() == kept


@pytest.mark.parametrize("keep", ["mlp", ["mlp"], iter(["gate_proj", "up_proj", "down_proj"])])
def test_accelerate_keeps_what_quantize_keeps(tmp_path, keep):
    assert formats_in(accelerate(tiny("Llama"), int4=True, keep=keep)) == quantized(tmp_path, "--keep", "mlp")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keep": "mlp"}, ValueError, "needs int4"),
        ({"int4": True, "keep": ["mlp", "head"]}, ValueError, "'head' matches no layer"),
        ({"int4": True, "keep": [3]}, TypeError, r"keep is \[3\]"),
        ({"int4": True, "keep": None}, TypeError, "keep is None"),
    ],
)
def test_patterns_that_accelerate_refuses(options, error, message):
    model = tiny("Llama")
    with pytest.raises(error, match=message):
        accelerate(model, **options)
    assert not quantized_weights(model)


@pytest.mark.parametrize("flags", [(), ("--group-size", 64), ("--keep", "lm_head"), ("--bits", 8)])
def test_explain_shows_a_tied_head_as_it_was_saved(tmp_path, flags):
    is_packed = "lm_head" in quantized(tmp_path, *flags, tie_word_embeddings=True)
    rows = run("explain", "--arch", "gfx942", "--config", tmp_path / "out", "--json")["rows"]
    assert {"fp8" in row["shape"] for row in rows if row["layer"] == "lm_head"} == {is_packed}


def test_a_table_may_be_all_that_is_left(tmp_path):
    assert quantized(tmp_path, "--keep", "layers", "--keep", "lm_head") == {"embed_tokens": "fp8"}


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--bits", 3], 2, "3 is neither 4 nor 8"),
        (["--group-size", 48], 2, "48 is not a power of two"),
        (["--keep", "head\x1b"], 1, r"the pattern 'head\x1b' matches no layer"),
        (["--keep", "*"], 1, "--keep leaves no layer"),
    ],
)
def test_flags_that_quantize_refuses(tmp_path, flags, code, message):
    tiny("Llama").save_pretrained(tmp_path / "dense")
    assert message in run("quantize", tmp_path / "dense", "--out", tmp_path / "out", *flags, code=code)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_loaded", [False, True], ids=["rounded", "loaded"])
@pytest.mark.parametrize(("tied", "op"), [(False, "int8_gemm"), (True, "fp8_weight_gemm")])
def test_a_model_that_casts_to_a_weights_dtype_stays_on_the_kernels(one_backend, tmp_path, tied, op, is_loaded):
    model = accelerate(tiny("Llama", tie_word_embeddings=tied).to(one_backend.device), int4=True)
    if is_loaded:
        model.save_pretrained(tmp_path)
        model = load_quantized(tmp_path, device=one_backend.device)
    head = model.lm_head
    x = torch.randn(1, head.in_features, device=one_backend.device)
    with torch.no_grad(), trace() as calls:
        head(x.to(head.weight.dtype))
    assert [call.op for call in calls] == [op]
    assert head.weight.dequantize().dtype == torch.float32
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16
