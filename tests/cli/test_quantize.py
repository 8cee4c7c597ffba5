"""`vllm-rocm quantize`."""

import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoints import edit_tensors, write_checkpoint, write_tokenizer
from tests.cli.test_commands import run
from tests.models import multimodal, tiny
from vllm_rocm import Int4Weight, accelerate, load_quantized
from vllm_rocm._cli import quantize


@pytest.fixture
def dense(tmp_path):
    folder = tmp_path / "dense"
    tiny("Qwen2").save_pretrained(folder)
    write_tokenizer(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 7, "temperature": 0.5}')
    return folder


def test_the_result_is_accelerates(dense, tmp_path):
    out = tmp_path / "new/int4"
    assert "Loading weights" in run("quantize", dense, "--out", tmp_path / "other")
    assert run("quantize", dense, "--out", out, "--json")["int4_layers"] == 15
    device = "cuda" if torch.cuda.is_available() else "cpu"
    expected = accelerate(transformers.AutoModelForCausalLM.from_pretrained(dense).to(device), int4=True)
    model = load_quantized(out, device=device)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert model.generation_config.eos_token_id == 7
    assert (out / "tokenizer.json").read_bytes() == (dense / "tokenizer.json").read_bytes()
    assert list(out.parent.iterdir()) == [out]


def test_named_templates_are_copied_and_the_weights_are_as_readable_as_the_rest(dense, tmp_path):
    template = "additional_chat_templates/tool_use.jinja"
    (dense / template).parent.mkdir()
    (dense / template).write_text("{{ messages }}")
    run("quantize", dense, "--out", tmp_path / "out")
    assert (tmp_path / "out" / template).read_text() == "{{ messages }}"
    assert len({path.stat().st_mode for path in (tmp_path / "out").glob("*.*")}) == 1


def test_a_vision_tower_is_kept(tmp_path):
    multimodal("Qwen3_5").save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", "--out", tmp_path / "out")
    assert any("visual" in name for name in load_file(tmp_path / "out/model.safetensors"))
    assert load_quantized(tmp_path / "out").can_generate()


@pytest.mark.skipif(not hasattr(transformers, "SarvamMoEConfig"), reason="needs a later transformers")
def test_layers_that_transformers_splits_as_it_loads(tmp_path):
    experts = {"moe_intermediate_size": 64, "num_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    tiny("SarvamMoE", **experts).save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", "--out", tmp_path / "out")
    assert isinstance(load_quantized(tmp_path / "out").model.layers[0].self_attn.q_proj.weight, Int4Weight)


def test_one_dense_layer_is_held_at_a_time(dense, tmp_path, monkeypatch):
    from vllm_rocm._transformers.stored import StoredTensor

    read = StoredTensor.__getitem__
    layers = []
    held = []

    def watched(self, index):
        tensor = read(self, index)
        if self.name.endswith("proj.weight"):
            layers.append(weakref.ref(tensor.untyped_storage()))
            held.append(sum(layer() is not None for layer in layers))
        return tensor

    monkeypatch.setattr(StoredTensor, "__getitem__", watched)
    run("quantize", dense, "--out", tmp_path / "out")
    assert len(held) == 14 and max(held) == 1


def test_a_failure_leaves_nothing(dense, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(quantize.shutil, "copyfile", full_disk)
    assert "the disk is full" in run("quantize", dense, "--out", tmp_path / "out", code=1)
    edit_tensors(dense, {"lm_head.weight": torch.full((96, 128), torch.nan)})
    assert "lm_head" in run("quantize", dense, "--out", tmp_path / "out", code=1)
    assert list(tmp_path.iterdir()) == [dense]


def test_what_is_refused(dense, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "current folder" in run("quantize", dense, "--out", ".", code=2)
    assert "not an empty folder" in run("quantize", dense, "--out", dense, code=2)
    write_checkpoint(tmp_path, "awq")
    assert "quantized already" in run("quantize", tmp_path, "--out", tmp_path / "out", code=1)
