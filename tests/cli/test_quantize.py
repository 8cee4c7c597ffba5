"""`vllm-rocm quantize`."""

import json
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoints import edit_config, edit_tensors, write_checkpoint, write_tokenizer
from tests.cli.test_commands import run
from tests.every_family import logits_of
from tests.models import multimodal, tiny
from tests.support import needs_simulator, run_python
from vllm_rocm import accelerate, load_quantized
from vllm_rocm._cli.commands import quantize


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
    report = run("quantize", dense, "--out", out, "--json")
    assert report["layers"] == {"fp8": 1, "int4": 4, "int8": 11} and report["int4_layers"] == 4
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
    assert load_quantized(tmp_path / "out").model.layers[0].self_attn.q_proj.weight.type_name == "int8"


def test_one_dense_layer_is_held_at_a_time(dense, tmp_path, monkeypatch):
    from vllm_rocm._transformers.checkpoint.stored import StoredTensor

    read = StoredTensor.__getitem__
    layers = []
    held = []

    def watched(self, index):
        tensor = read(self, index)
        if self.name.endswith("proj.weight") and tensor.dim() == 2:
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


def test_what_is_refused(dense, tmp_path):
    assert "not an empty folder" in run("quantize", dense, "--out", dense, code=2)
    write_checkpoint(tmp_path, "awq")
    assert "quantized already" in run("quantize", tmp_path, "--out", tmp_path / "out", code=1)


@pytest.mark.parametrize(
    ("model", "layer"),
    [(lambda: tiny("Glm4Moe"), "model.layers.2"), (lambda: multimodal("Qwen3_5Moe"), "mtp.layers.0")],
    ids=["Glm4Moe", "Qwen3_5Moe"],
)
@pytest.mark.parametrize("shard_size", ["2GB", "60KB"])
def test_the_mtp_layer_is_kept(tmp_path, monkeypatch, model, layer, shard_size):
    model().save_pretrained(tmp_path / "dense")
    shapes = {
        "eh_proj.weight": (128, 256),
        "mlp.experts.gate_up_proj": (3, 8, 4),
        "mlp.experts.0.up_proj.weight": (8, 4),
    }
    mtp = {f"{layer}.{name}": torch.randn(shape) for name, shape in shapes.items()}
    edit_tensors(tmp_path / "dense", mtp)
    monkeypatch.setattr(quantize, "_SHARD_SIZE", shard_size)
    run("quantize", tmp_path / "dense", "--out", tmp_path / "out")
    load_quantized(tmp_path / "out").save_pretrained(tmp_path / "again")
    for folder in (tmp_path / "out", tmp_path / "again"):
        saved = {name: t for shard in folder.glob("*.safetensors") for name, t in load_file(shard).items()}
        torch.testing.assert_close({name: saved.get(name) for name in mtp}, mtp, rtol=0, atol=0)
        assert f"{layer}.eh_proj" in json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]


def test_the_dtype_is_not_guessed(tmp_path):
    model = tiny("Llama")
    model.model.layers[0].mlp.up_proj.weight *= 1e4
    model.model.layers[0].mlp.gate_proj.weight *= 1e2
    model.save_pretrained(tmp_path / "dense")
    edit_config(tmp_path / "dense", dtype=None)
    run("quantize", tmp_path / "dense", "--out", tmp_path / "out")
    model = load_quantized(tmp_path / "out")
    assert model.dtype == torch.bfloat16 and logits_of(model).isfinite().all()


def test_settings_and_files_are_not_lost(dense, tmp_path):
    (dense / "generation_config.json").unlink()
    edit_config(dense, do_sample=True, temperature=0.25, auto_map={"AutoTokenizer": ["code.Tokenizer", None]})
    for name in ("code.py", "NOTICE", "1_Pooling/config.json", "original/params.json", "original/consolidated.pth"):
        (dense / name).parent.mkdir(exist_ok=True)
        (dense / name).write_text(name)
    assert "other weights are not copied: original" in run("quantize", dense, "--out", tmp_path / "out")
    source, result = (json.loads((folder / "config.json").read_text()) for folder in (dense, tmp_path / "out"))
    assert source.items() <= result.items()
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.temperature == 0.25
    assert all((tmp_path / "out" / name).read_text() == name for name in ("code.py", "NOTICE", "1_Pooling/config.json"))


def test_an_empty_folder_is_filled_and_not_replaced(dense, tmp_path, monkeypatch):
    """A mount point and the current folder can't be replaced."""
    out = tmp_path / "out"
    out.mkdir(mode=0o700)
    before = out.stat()
    monkeypatch.chdir(out)
    run("quantize", dense, "--out", ".")
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert load_quantized(out).can_generate() and not list(out.glob(".*"))


def test_an_out_that_can_not_be_a_folder_gets_one_line(dense, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for out, cause in (
        ("loop", "symbolic links"),
        ("loop/in", "symbolic links"),
        ("dense/config.json/in", "Not a dir"),
    ):
        message = run("quantize", dense, "--out", tmp_path / out, code=1)
        assert message.startswith("vllm-rocm: can't quantize") and cause in message


def test_sigterm_midway_leaves_nothing(dense, tmp_path):
    code = """
import os, signal
from vllm_rocm._cli.commands import quantize
quantize.shutil.copyfile = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
from vllm_rocm.__main__ import main
main()
"""
    assert run_python(code, "quantize", dense, "--out", tmp_path / "new/out").returncode != 0
    assert list(tmp_path.iterdir()) == [dense]


def test_a_fresh_file_system_is_empty_enough(dense, tmp_path):
    (tmp_path / "out/lost+found").mkdir(parents=True)
    run("quantize", dense, "--out", tmp_path / "out")
    assert {"lost+found", "model.safetensors"} <= {path.name for path in (tmp_path / "out").iterdir()}


@needs_simulator
def test_an_adapter_is_copied_and_generate_applies_it(tmp_path):
    dense = tmp_path / "dense"
    model = tiny("Llama")
    model.save_pretrained(dense)
    write_tokenizer(dense)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).save_pretrained(
        dense
    )
    run("quantize", dense, "--out", tmp_path / "out")
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    for arguments in ([dense], [dense, "--int4"], [tmp_path / "out"]):
        run(
            "generate",
            "--model",
            *arguments,
            "--simulate",
            "gfx942",
            "--prompt",
            "a b",
            "--max-new-tokens",
            "2",
            "--verify",
        )
