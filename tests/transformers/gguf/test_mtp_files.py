"""An MTP layer in a file of its own, and the drafts of the layers that only a GGUF file renames."""

import copy
import functools
import warnings

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_layers import MtpModel

from tests.checkpoints import edit_config
from tests.decode.drafts import test_mtp, test_mtp_streams
from tests.decode.drafts.conftest import drafted  # noqa: F401
from tests.decode.drafts.support import generate
from tests.generation import prompt
from tests.transformers.gguf.cases import qwens_mtp_name, with_mtp
from tests.transformers.gguf.converter import converted
from tests.transformers.gguf.hub import served
from vllm_rocm import load_quantized
from vllm_rocm._transformers.checkpoint import skipped
from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.gguf.loading import outline_of
from vllm_rocm._transformers.gguf.locations import mtp_files

pytestmark = pytest.mark.filterwarnings("error:vllm_rocm. (the|no) MTP", "ignore:vllm_rocm. (only|generate)")

_NORM = "blk.2.nextn.enorm.weight"


@pytest.fixture
def drafts_of(request, one_backend):
    found = request.getfixturevalue("drafted")
    ids = prompt(one_backend.device)

    def run(file):
        found.clear()
        model = load_quantized(file, torch.float16, one_backend.device)
        assert not generate(model, ids, 4, eos_token_id=None, **test_mtp.THREE).reasons("torch")
        assert {count for _, count, _ in found} == {0, 1, 2}
        return list(found)

    return run


def written_apart(contents, folder):
    model, layer = contents.apart()
    folder.mkdir()
    layer.write(folder / "mtp-m.gguf")
    return model.write(folder / "m.gguf")


def test_glm_4_7_flash_drafts_with_transformers_logits(tmp_path, drafts_of):
    source, extras = test_mtp.source_of("glm4_moe_lite")
    drafts = drafts_of(written_apart(converted(source, extras), tmp_path / "gguf"))
    folder = test_mtp.write_folder(tmp_path / "dense", source, extras)
    edit_config(folder, mlp_layer_types=["dense", "sparse"], mtp_mlp_layer_types=["sparse"])
    test_mtp.assert_their_logits(drafts, *test_mtp.their_layer(folder))


def test_flash_next_drafts_with_transformers_logits(tmp_path, drafts_of):
    source, extras = test_mtp.source_of("qwen4_exp_text")
    extras = {key: 0.1 * tensor if "input_mix" in key else tensor for key, tensor in extras.items()}
    drafts = drafts_of(written_apart(converted(source, extras, joins=True), tmp_path / "gguf"))
    renamed = {qwens_mtp_name(key): tensor for key, tensor in extras.items()}
    folder = test_mtp_streams.write_folder(tmp_path / "dense", source, renamed)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    layer = MtpModel.from_pretrained(stock)
    for text, count, logits in drafts:
        wanted = test_mtp_streams.their_logits(stock, layer, text, count)
        assert (logits[0] - wanted).norm() <= 0.02 * wanted.norm()


@pytest.mark.parametrize(
    "case",
    ["qwen3_5_text"]
    + [
        pytest.param(case, marks=pytest.mark.slow)
        for case in ("qwen3_5_moe_text", "qwen3_next", "qwen4_exp_text", "glm4_moe", "glm4_moe_lite", "deepseek_v3")
    ],
)
def test_the_drafts_are_those_of_a_layer_inside(tmp_path, drafts_of, case):
    contents = converted(*with_mtp(case)).quantized("Q8_0")
    inside = drafts_of(contents.write(tmp_path / "whole.gguf"))
    torch.testing.assert_close(drafts_of(written_apart(contents, tmp_path / "apart")), inside, rtol=0, atol=0)


@functools.cache
def _whole():
    contents = converted(*with_mtp("qwen3_5_text"))
    contents.keys["general.name"] = "Small 1.5"
    return contents


def write_model(path):
    return _whole().apart()[0].write(path)


def write_layer(path, mark=0, keys=None, tensors=None, **options):
    """`loaded_mark` finds the mark again. A tensor of None is left out."""
    layer = copy.copy(_whole().apart()[1])
    layer.keys = layer.keys | (keys or {})
    changed = layer.tensors | {_NORM: np.full(256, 1 + mark, np.float32)} | (tensors or {})
    layer.tensors = {name: tensor for name, tensor in changed.items() if tensor is not None}
    return layer.write(path, **options)


def loaded_mark(name, **options):
    norm = skipped.all_kept_by(load_quantized(name, **options)).get("mtp.pre_fc_norm_embedding.weight")
    return None if norm is None else norm[0].item()


def test_files_of_other_models_are_ignored(tmp_path, path):
    write_layer(tmp_path / "mtp-a.gguf", keys={"general.name": "Small 15"})
    write_layer(tmp_path / "mtp-b.gguf", keys={"{}.attention.head_count": 16})
    write_layer(tmp_path / "mtp-c.gguf", keys={"{}.block_count": 4})
    write_layer(tmp_path / "mtp-d.gguf", tensors={"token_embd.weight": np.zeros((8, 256), np.float32)})
    _, other = _whole().apart()
    other.architecture = "qwen3next"
    other.write(tmp_path / "mtp-e.gguf")
    assert loaded_mark(write_model(path)) is None
    write_layer(tmp_path / "mtp-f.gguf", 5, keys={"general.name": "small-1.5"}, split_max_tensors=10)
    assert loaded_mark(path) == 5


def test_a_layer_inside_comes_first(tmp_path, path):
    write_layer(tmp_path / "mtp-m.gguf", 50)
    assert loaded_mark(_whole().write(path)) not in (None, 50)


def test_each_bad_file_gives_one_warning(tmp_path, path):
    whole = write_layer(tmp_path / "mtp-0.gguf").read_bytes()
    (tmp_path / "mtp-0.gguf").write_bytes(whole[:-100])
    (tmp_path / "mtp-1.gguf").write_bytes(whole[:100])
    write_layer(tmp_path / "mtp-2.gguf", np.inf)
    write_layer(tmp_path / "mtp-3.gguf", keys={"{}.novelty": 1})
    write_layer(tmp_path / "mtp-4.gguf", tensors={_NORM: None})
    write_layer(tmp_path / "mtp-5.gguf", tensors={"blk.2.novelty.weight": np.ones(4, np.float32)})
    write_layer(tmp_path / "mtp-6.gguf", tensors={name: None for name in _whole().tensors if "blk.2." in name})
    causes = "cut short", "past its end", "not finite", "key qwen35.novelty", "no tensor", "no place", "no MTP layer"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert loaded_mark(write_model(path)) is None
    messages = [str(each.message) for each in caught if "MTP" in str(each.message)]
    for number, (message, cause) in enumerate(zip(messages, causes, strict=True)):
        assert f"mtp-{number}.gguf is not used" in message and cause in message


def test_the_order_of_several_files(tmp_path):
    order = ["MTP/mtp-m-q4_k_xl.gguf", "mtp-m-Q8_0.gguf", "mtp-m-Q4_K_M.gguf", "mtp-m-Q6_K.gguf", "mtp-m-BF16.gguf"]
    for name in (*order, "UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", "other/mtp-m.gguf", "mtp-m.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert mtp_files(tmp_path / "UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", None) == [str(tmp_path / name) for name in order]
    assert mtp_files(tmp_path / "other/m.gguf", None) == [str(tmp_path / "other/mtp-m.gguf")]


def test_only_loading_downloads_it(tmp_path, monkeypatch):
    (folder := tmp_path / "served").mkdir()
    write_model(folder / "m-Q4_0.gguf")
    for kind in ("Q4_0", "Q8_0"):
        write_layer(folder / f"mtp-a-{kind}.gguf", keys={"general.name": "Another"})
    write_layer(folder / "mtp-m-Q8_0.gguf", 8)
    write_layer(folder / "mtp-m-F16.gguf", 16)
    with served(folder) as (address, sent):
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        hub = huggingface_hub.HfApi(address, token=False)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
        outline_of(GgufFile("owner/repo:Q4_0"))
        assert sent == ["m-Q4_0.gguf"]
        assert loaded_mark("owner/repo:Q4_0") == 8
        assert sent == ["m-Q4_0.gguf", "mtp-a-Q4_0.gguf", "mtp-m-Q8_0.gguf"]
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert loaded_mark("owner/repo", gguf_file="m-Q4_0.gguf") == 8
