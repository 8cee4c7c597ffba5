"""The models of Flash-Next's blocks load from W4A16, and are rounded with care."""

import pytest
import torch

from tests.every_family import logits_of
from tests.transformers.checkpoint.qwen4_models import SETTINGS, qwen4, stored_in, with_a_tower, write_w4a16
from vllm_rocm import accelerate, load_quantized
from vllm_rocm._transformers.checkpoint import skipped
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights
from vllm_rocm._weights.int4 import Int4Weight
from vllm_rocm._weights.spec import WeightSpec

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. (only|attention|generate)")


@pytest.mark.parametrize("family", SETTINGS)
def test_w4a16_with_a_tower_and_an_mtp_layer(tmp_path, family):
    mtp = {"mtp.fc_hidden.weight": torch.randn(128, 128), "mtp.hyper_connection_mixer.hc_norm.weight": torch.randn(512)}
    expert = "mtp.layers.0.mlp.experts.0.up_proj"
    dense = write_w4a16(tmp_path / "a", with_a_tower(family), mtp | {f"{expert}.weight": torch.randn(96, 128)})
    model = load_quantized(tmp_path / "a", torch.float32)
    assert isinstance(model, type(dense))
    assert len(quantized_weights(model)) == (6 if family == "Qwen4" else 4)
    torch.testing.assert_close(logits_of(model), logits_of(dense.float()), rtol=0, atol=5e-3)
    kept = skipped.kept_by(model)
    torch.testing.assert_close(kept.tensors, mtp)
    assert list(kept.weights) == [expert]

    model.save_pretrained(tmp_path / "b")
    assert stored_in(tmp_path / "b").keys() == stored_in(tmp_path / "a").keys()
    assert torch.equal(logits_of(load_quantized(tmp_path / "b", torch.float32)), logits_of(model))


@pytest.mark.parametrize("int4", [True, 128])
def test_what_chooses_stays_dense(int4):
    model = accelerate(qwen4(), int4=int4)
    dense = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    assert dense == {"block_inject_weight", "index_qk_proj", "shared_expert_gate"}
    weights = quantized_weights(model)
    mixes = {WeightSpec.of(weight._packed()).format for name, weight in weights.items() if "input_mix" in name}
    assert mixes == {"int8" if int4 is True else "int4"}


def test_a_checkpoint_that_has_quantized_what_chooses(tmp_path):
    model = qwen4("Qwen4", torch.float16)
    names = "model.layers.1.self_attn.indexer.index_qk_proj", "model.layers.0.mlp_hyper_connection.block_inject_weight"
    for name in (*names, "lm_head"):
        slot = Slot.named(model, name)
        slot.install(Int4Weight.from_float(slot.matrix(), 32))
    accelerate(model).save_pretrained(tmp_path)
    loaded = load_quantized(tmp_path)
    assert list(quantized_weights(loaded)) == ["lm_head"]
    for name in names:
        assert torch.equal(loaded.get_submodule(name).weight, model.get_submodule(name).weight.dequantize())
