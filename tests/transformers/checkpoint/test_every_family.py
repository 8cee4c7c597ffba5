"""Loading and saving, over every family in transformers that can be built small."""

import json
import re

import pytest
import torch
import transformers

from tests import every_family
from tests.checkpoints import edit_config, edit_tensors
from tests.cli.test_commands import run
from tests.every_family import logits_of
from tests.transformers.checkpoint.qwen4_models import stored_in
from vllm_rocm import Fp8Weight, Int4Weight, Mxfp4Weight, accelerate, load_quantized
from vllm_rocm._transformers.checkpoint.tables.writing import FORMAT_KEY
from vllm_rocm._transformers.layers.host_tables import host_tables
from vllm_rocm._transformers.layers.slots import Slot, int4_groups, quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore")

# These run in `make test` too. Each has a way of its own to store its experts or to name its tensors.
USUAL = [
    "Gemma4ForConditionalGeneration",
    "GptOssForCausalLM",
    "Inkling2ForCausalLM",
    "Llama4ForCausalLM",
    "MixtralForCausalLM",
    "NemotronHForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
]
# transformers must read these.
ALWAYS_READ = ["LlamaForCausalLM", "Qwen3_5ForConditionalGeneration"]
USUAL += ALWAYS_READ
ARCHITECTURES = [
    pytest.param(name, marks=() if name in USUAL else pytest.mark.slow) for name in every_family.architectures()
]
ROUNDINGS = {
    "int4": lambda matrix: Int4Weight.from_float(matrix, 32),
    "symmetric int4": lambda matrix: Int4Weight.from_float(matrix, 32, symmetric=True),
    "fp8": Fp8Weight.from_float,
    "mxfp4": Mxfp4Weight.from_float,
}
SKIPPED = "a_module_that_transformers_lacks.weight"


@pytest.fixture
def stock(architecture, tmp_path):
    """As transformers loads it from `tmp_path / "dense"`."""
    model = every_family.small_model(architecture)
    if model is None:
        assert architecture not in USUAL
        pytest.skip("it can't be built small, or needs more than text")
    if not int4_groups(model):
        pytest.skip("it has no linear layer to quantize")
    model.save_pretrained(tmp_path / "dense")
    edit_config(tmp_path / "dense", a_setting_that_transformers_lacks=[1, 2])
    edit_tensors(tmp_path / "dense", {SKIPPED: torch.randn(3, 5)})
    config = transformers.AutoConfig.from_pretrained(tmp_path / "dense")
    return type(model).from_pretrained(tmp_path / "dense", config=config).requires_grad_(False)


def assert_close(logits, expected, tolerance):
    assert (logits - expected).norm() <= tolerance * expected.norm()


def opened(kind, folder):
    """The model and the weights to which transformers gave random values, or None if it raised."""
    try:
        model, report = kind.from_pretrained(folder, output_loading_info=True)
    except Exception:
        return None
    return model, {re.sub(r"\.weight_\w+$", ".weight", key) for key in report["missing_keys"]}


def assert_transformers_is_right_or_raises(folder, model, may_raise=False):
    # Another class of the same config has the layers under other names.
    for auto in (transformers.AutoModel, transformers.AutoModelForCausalLM):
        if (quantized := opened(auto, folder)) and (dense := opened(auto, folder.with_name("dense"))):
            assert quantized[1] <= dense[1], auto.__name__
    name = type(model).__name__
    found = opened(getattr(transformers, name), folder)
    try:
        logits = logits_of(found[0]) if found else None
    except Exception:
        logits = None
    if logits is None:
        assert may_raise or name not in ALWAYS_READ
    else:
        assert_close(logits, logits_of(model), 1e-2)  # It dequantizes in the scales' 16 bits.


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_quantize_keeps_the_model_that_stock_builds(stock, tmp_path):
    run("quantize", tmp_path / "dense", "--out", tmp_path / "int4")
    model = load_quantized(tmp_path / "int4")
    assert isinstance(model, type(stock))
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop(FORMAT_KEY, None)
    assert model.config.to_dict() | {"_name_or_path": ""} == stock.config.to_dict() | {"_name_or_path": ""}
    assert getattr(model, "generation_config", None) == getattr(stock, "generation_config", None)
    assert_transformers_is_right_or_raises(tmp_path / "int4", model)

    source, result = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("dense", "int4"))
    for key in ("transformers_weights", FORMAT_KEY):
        (result.get("text_config") or {}).pop(key, None)
    assert source.items() <= result.items()
    assert torch.equal(*(stored_in(tmp_path / name)[SKIPPED] for name in ("dense", "int4")))

    weights = quantized_weights(model)
    for name, weight in weights.items():
        slot = Slot.named(stock, name)
        values = weight._packed().dequantize(torch.float32)
        assert_close(values, slot.matrix(), 0.15)
        slot.install_dense(values)
    for name, embedding in host_tables(model).items():
        weights[name] = values = embedding(torch.arange(embedding.num_embeddings))
        assert_close(values, stock.get_submodule(name).weight, 0.03)
        stock.get_submodule(name).weight.copy_(values)
    # Some heads round their input to their weight's dtype, which for an int4 weight is that of its 16-bit scales.
    assert_close(logits_of(model), logits_of(stock), 2e-3)
    state = model.state_dict()
    for name, tensor in stock.state_dict().items():
        assert name.removesuffix(".weight") in weights or torch.equal(state[name], tensor), name


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_what_we_save_is_right_wherever_it_is_opened(stock, tmp_path, rounding):
    for name in int4_groups(stock):
        slot = Slot.named(stock, name)
        slot.install(ROUNDINGS[rounding](slot.matrix()))
    accelerate(stock).save_pretrained(tmp_path / "saved")
    assert torch.equal(logits_of(load_quantized(tmp_path / "saved")), logits_of(stock))
    # compressed-tensors decodes MXFP4 to bf16, which an fp32 model then can't multiply by.
    assert_transformers_is_right_or_raises(tmp_path / "saved", stock, may_raise=rounding == "mxfp4")
