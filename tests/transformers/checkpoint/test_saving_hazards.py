"""A save leaves a whole checkpoint or the old one, and what it writes is right wherever it is opened."""

import json
import pickle
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import assert_same_weights, write_checkpoint
from tests.every_family import logits_of
from tests.models import tiny
from tests.support import ROOT, assert_exact, run_python
from vllm_rocm import Int4Weight, accelerate, load_quantized
from vllm_rocm._transformers.layers.slots import Slot, int4_groups

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. only")

SAVE = "import os, resource, sys, vllm_rocm; model = vllm_rocm.load_quantized(sys.argv[1])\n"


def snapshot(folder):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in (folder, *folder.rglob("*"))}


def test_a_failed_save_leaves_the_old_one(tmp_path):
    write_checkpoint(tmp_path, "gptq", shards=2)
    before = snapshot(tmp_path)
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"
    done = run_python(SAVE + limit + "model.save_pretrained(sys.argv[1])", tmp_path)
    assert snapshot(tmp_path) == before
    assert "OSError: the weights can't be written" in done.stderr


@pytest.mark.parametrize("target", ["", "new/folder"])
def test_a_killed_save_leaves_the_old_one_and_nothing_else(tmp_path, target):
    write_checkpoint(tmp_path, "gptq")
    before = snapshot(tmp_path)
    code = """
from transformers import modeling_utils
write = modeling_utils.safe_save_file
modeling_utils.safe_save_file = lambda *args, **kwargs: (write(*args, **kwargs), os.killpg(0, 9))
model.save_pretrained(sys.argv[2], max_shard_size="40KB")
"""
    command = [sys.executable, "-c", SAVE + code, tmp_path, tmp_path / target]
    # The pipe closes only when every process that the save started has ended.
    done = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, start_new_session=True)
    assert done.returncode == -signal.SIGKILL
    assert snapshot(tmp_path) == before


def test_a_save_that_fails_as_the_files_are_moved_leaves_the_old_one(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    model = load_quantized(tmp_path)
    (tmp_path / "model.safetensors.index.json").mkdir()
    before = snapshot(tmp_path)
    with pytest.raises(OSError, match="is a folder"):
        model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("shards", "max_shard_size"), [(1, "40KB"), (3, "1GB"), (3, "40KB")])
def test_a_save_replaces_all_the_old_weights_and_keeps_their_permissions(tmp_path, shards, max_shard_size):
    dense = write_checkpoint(tmp_path, "gptq", shards=shards)
    for path in tmp_path.glob("*.safetensors"):
        path.chmod(0o640)
    (tmp_path / "config.json").chmod(0o604)
    tmp_path.chmod(0o2750)
    save_file({"other": torch.ones(1)}, tmp_path / "notes.safetensors")
    load_quantized(tmp_path).save_pretrained(tmp_path, max_shard_size=max_shard_size)
    assert_same_weights(load_quantized(tmp_path), dense)
    listed = set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert {path.name for path in tmp_path.glob("*.safetensors")} - listed == {"notes.safetensors"}
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in listed} == {0o640}
    assert ((tmp_path / "config.json").stat().st_mode & 0o777, tmp_path.stat().st_mode & 0o7777) == (0o604, 0o2750)


def test_a_save_replaces_a_link_and_not_the_file_behind_it(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    dense = write_checkpoint(tmp_path / "blobs", "gptq")
    before = snapshot(tmp_path / "blobs")
    for path in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(path)
    load_quantized(tmp_path / "snapshot").save_pretrained(tmp_path / "snapshot")
    assert_same_weights(load_quantized(tmp_path / "snapshot"), dense)
    assert snapshot(tmp_path / "blobs") == before


def with_symmetric_weights(model, asymmetric=()):
    for name in int4_groups(model):
        slot = Slot.named(model, name)
        slot.install(Int4Weight.from_float(slot.matrix(), 32, symmetric=name not in asymmetric))
    return accelerate(model)


def test_transformers_still_reads_the_experts_that_it_can(tmp_path):
    model = with_symmetric_weights(tiny("Mixtral", torch.float32))
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits_of(theirs), logits_of(model), rtol=0, atol=0.02)


@pytest.mark.parametrize("family", ["GptOss", "Mixtral"])
def test_stock_does_not_read_our_folder_as_random_weights(tmp_path, family):
    with_symmetric_weights(tiny(family), ["model.layers.1.mlp.experts.down_proj"]).save_pretrained(tmp_path)
    with pytest.raises(OSError, match="vllm_rocm.load_quantized"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("part", ["model", "model.layers.0.mlp", "lm_head"])
def test_a_model_saves_the_parts_that_were_quantized_alone(tmp_path, part):
    model = tiny("Llama", torch.float32)
    accelerate(model.get_submodule(part), int4=True)
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits_of(theirs), logits_of(model), rtol=0, atol=0.02)


@pytest.mark.parametrize("int4", [False, True])
def test_a_state_dict_can_be_saved(tmp_path, int4):
    model = tiny("GptOss")
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(accelerate(model, int4=int4).state_dict(), tmp_path / "state.safetensors")
    expected = dict(model.state_dict()) if int4 else expected
    torch.testing.assert_close(load_file(tmp_path / "state.safetensors"), expected, rtol=0, atol=0)


def test_a_state_dicts_copy_can_be_assigned():
    model, other = (accelerate(tiny("GptOss")) for _ in range(2))
    model.load_state_dict(other.state_dict(), assign=True)
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        assert type(ours) is torch.nn.Parameter and ours.stride() == theirs.stride() and torch.equal(ours, theirs)


def test_a_write_to_a_state_dicts_copy_is_not_lost_silently():
    model = accelerate(tiny("GptOss"))
    name = "model.layers.0.mlp.experts.down_proj"
    copy = model.state_dict()[name]
    for target in (copy, copy.data, copy[0], copy.data.mT):
        with torch.inference_mode(), pytest.raises(TypeError, match="load_state_dict"):
            target.zero_()
    assert type(pickle.loads(pickle.dumps(copy))) is torch.Tensor
    model.load_state_dict({name: torch.zeros_like(model.state_dict()[name])}, strict=False)
    assert_exact(model.get_parameter(name), torch.zeros(2, 160, 128).bfloat16())
