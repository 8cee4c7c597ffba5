"""Flash-Next's table of n-grams stays on the host, in the form that its file has."""

import copy
import io
import json
import os
import pickle
import re
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from tests.checkpoints import int4_layer
from tests.cli.test_commands import run
from tests.every_family import logits_of
from tests.support import run_python
from tests.transformers.checkpoint.qwen4_models import (
    SHARDS,
    TABLE,
    qwen4,
    stored_in,
    table_of,
    with_a_tower,
    write_in_two_files,
    write_w4a16,
)
from tests.transformers.gguf.converter import blocks_of
from vllm_rocm import accelerate, load_quantized
from vllm_rocm._transformers.checkpoint.tables import writing
from vllm_rocm._transformers.layers.host_tables import host_parameters, host_tables
from vllm_rocm._weights.block.gguf_blocks import GGUF_TYPES
from vllm_rocm._weights.host.mapped_files import MappedFiles
from vllm_rocm._weights.host.table import HostTable

pytestmark = pytest.mark.filterwarnings("ignore:vllm_rocm. (only|attention|generate)")

DTYPES = torch.float16, torch.bfloat16, torch.float32
STEM = f"model.{TABLE}."


def stored_table(kind, sizes, width=160):
    """The tensors of a table whose shards have so many rows, and its values."""
    factor = {"fp8": {"weight_scale": torch.tensor(0.013)}, "nvfp4": {"weight_scale_2": torch.tensor([0.013])}}
    shards = [_shard(kind, rows, width) for rows in sizes]
    tensors = {f"shard_{at}.{name}": each for at, (parts, _) in enumerate(shards) for name, each in parts.items()}
    values = torch.cat([values for _, values in shards]).float()
    return tensors | factor.get(kind, {}), values * torch.tensor(0.013 if kind in factor else 1.0)


def _shard(kind, m, k):
    if isinstance(kind, torch.dtype):
        values = (torch.randn(m, k) * 10 ** torch.linspace(-7, 0, k)).to(kind)
        return {"weight": values}, values
    if kind == "fp8":
        codes = (torch.randint(127, (m, k)) + 128 * torch.randint(2, (m, k))).byte().view(torch.float8_e4m3fn)
        return {"weight": codes}, codes.float()
    if kind == "nvfp4":
        codes = torch.randint(16, (m, k))
        scales = torch.randint(100, (m, k // 16)).byte().view(torch.float8_e4m3fn)
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (-1) ** (codes // 8)
        parts = {"weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": scales}
        return parts, values * scales.float().repeat_interleave(16, 1)
    parts, values = int4_layer(kind, m, k)
    return {name: each for name, each in parts.items() if each is not None}, values


def rows_of(table, ids=None, dtype=torch.float32):
    ids = torch.arange(table.shape[0]) if ids is None else ids
    room = torch.full((ids.numel() + 2, table.shape[1]), torch.nan, dtype=dtype)
    table.gather(ids, room[1:-1])
    assert room[0].isnan().all() and room[-1].isnan().all()
    return room[1:-1]


def assert_gathers(table, values):
    ids = torch.cat([torch.arange(len(values)), torch.randint(len(values), (50,))])
    for dtype in DTYPES:
        assert torch.equal(rows_of(table, ids, dtype), values[ids].to(dtype))
    assert rows_of(table, ids[:0]).shape == (0, values.shape[1])


@pytest.mark.parametrize("kind", [*DTYPES, "fp8", "nvfp4", "compressed_symmetric", "compressed"], ids=str)
def test_rows_are_rounded_once(kind):
    for width in (160, 21) if kind in (*DTYPES, "fp8") else (160,):
        tensors, values = stored_table(kind, (24, 8, 40) if "compressed" in str(kind) else (21, 1, 40), width)
        assert_gathers(HostTable(tensors, width), values)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_rows_of_each_gguf_type(name):
    kind = gguf.GGMLQuantizationType[name]
    width = 160 if GGUF_TYPES[name].block_columns == 32 else 512
    blocks = blocks_of(torch.randn(37, width).numpy(), kind)
    table = HostTable({"weight": torch.from_numpy(blocks.copy())}, width, name)
    assert_gathers(table, torch.from_numpy(gguf.dequantize(blocks, kind)))


def test_threads_share_many_rows(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    tensors, values = stored_table("compressed", (64, 64))
    ids = torch.randint(128, (7001,))
    assert torch.equal(rows_of(HostTable(tensors, 160), ids), values[ids])


def test_bad_ids_and_buffers_are_refused():
    table = HostTable({"weight": torch.zeros(5, 32)}, 32)
    for bad in (-1, 5):
        with pytest.raises(IndexError, match="out of range for the 5 rows"):
            rows_of(table, torch.tensor([0, bad]))
    with pytest.raises(ValueError, match="expected contiguous int64"):
        rows_of(table, torch.zeros(2, dtype=torch.int32))
    for out in (torch.empty(1, 32), torch.empty(32, 2).T, torch.empty(2, 32).double(), torch.empty(2, 32).to("meta")):
        with pytest.raises(ValueError, match="expected contiguous rows of floats"):
            table.gather(torch.tensor([0, 1]), out)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A W4A16 folder, which no test changes, and its dense model."""
    folder = tmp_path_factory.mktemp("w4a16")
    return folder, write_w4a16(folder, qwen4(dtype=torch.float16))


def with_table(published, folder, tensors):
    others = {name: each for name, each in stored_in(published[0]).items() if not name.startswith(STEM)}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_bytes((published[0] / "config.json").read_bytes())
    write_in_two_files(folder, others | {STEM + name: each for name, each in tensors.items()})
    return folder


def mapped_from(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return Path(line.split()[-1])
    return None


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}, {"device_map": "auto"}], ids=str)
def test_a_loaded_table_is_its_files(published, options):
    folder, dense = published
    model = load_quantized(folder, **options)
    embedding = table_of(model)
    assert list(host_tables(model).values()) == [embedding] and not host_parameters(model)
    assert {mapped_from(each).parent for each in embedding.weight.tensors().values()} == {folder}
    ids = torch.randint(512, (2, 3, 4))
    torch.testing.assert_close(embedding(ids), table_of(dense)(ids).to(model.dtype), rtol=0, atol=0)
    assert accelerate(model, int4=128) is model and embedding.weight.is_mapped


def test_rows_that_are_only_on_disk(tmp_path):
    tensors, values = stored_table("compressed", [4096])
    files = MappedFiles()
    for name, tensor in tensors.items():
        with (tmp_path / name).open("wb") as file:
            file.write(tensor.contiguous().numpy().tobytes())
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    mapped = {name: files.tensor(tmp_path / name, 0, each.shape, each.dtype) for name, each in tensors.items()}
    ids = torch.randperm(4096)[:1001]
    assert torch.equal(rows_of(HostTable(mapped, 160, None, files), ids), values[ids])


def test_the_table_stays_while_its_model_runs_on_a_card(one_backend, published):
    model = load_quantized(published[0], device=one_backend.device)
    assert {each.device.type for each in table_of(model).state_dict().values()} == {"cpu"}
    exact = logits_of(copy.deepcopy(published[1]).float())
    assert (logits_of(model).cpu() - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("kind", ["fp8", "nvfp4", "compressed", "whole"])
def test_a_quantized_table_loads_saves_and_pickles(published, tmp_path, monkeypatch, kind):
    tensors, values = stored_table(torch.bfloat16 if kind == "whole" else kind, [512] if kind == "whole" else [128] * 4)
    tensors = {"weight": tensors["shard_0.weight"]} if kind == "whole" else tensors
    folder = with_table(published, tmp_path, tensors)
    model = load_quantized(folder, torch.float32)
    assert torch.equal(table_of(model)(torch.arange(512)), values)
    expected = logits_of(model)

    monkeypatch.setattr(writing, "_FILE_BYTES", 20_000)
    model.save_pretrained(folder)  # Over the files that it is mapped from.
    saved = {name.removeprefix(STEM): each for name, each in stored_in(folder).items() if name.startswith(STEM)}
    assert saved.keys() == tensors.keys()
    named = json.loads((folder / "config.json").read_text()).get("ple_embedding_dtype")
    assert named == {"fp8": "float8_e4m3fn", "nvfp4": "nvfp4"}.get(kind)
    torch.save(model, stream := io.BytesIO(), _use_new_zipfile_serialization=kind != "fp8")
    stream.seek(0)
    twins = torch.load(stream, weights_only=False), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for each in (model, load_quantized(folder, torch.float32), *twins):
        assert torch.equal(logits_of(each), expected)
    assert table_of(twins[-1]).weight is table_of(model).weight
    with pytest.raises(OSError, match="load_quantized"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shard_1.weight": None}, "the tensor shard_1.weight is missing"),
        ({"shard_3.weight": None}, r"it is \[384, 160\]; expected \[512, 160\]"),
        ({"weight_scale": None}, "the tensor weight_scale is missing"),
        ({"weight_scale": torch.ones(4)}, r"weight_scale has shape \[4\]"),
        ({"weight_scale": torch.tensor(torch.inf)}, "weight_scale is NaN or infinite"),
        ({"shard_2.weight": torch.zeros(128, 160)}, "shard_2.weight has dtype float32"),
        ({"shard_2.weight": torch.zeros(128, 80).to(torch.float8_e4m3fn)}, r"shard_2.weight has shape \[128, 80\]"),
        ({"shard_0.rotation": torch.ones(1)}, "shard_0.rotation is unsupported"),
    ],
)
def test_a_damaged_table_is_refused(published, tmp_path, changes, message):
    tensors = stored_table("fp8", [128] * 4)[0] | changes
    folder = with_table(published, tmp_path, {name: each for name, each in tensors.items() if each is not None})
    with pytest.raises(ValueError, match=f"{TABLE}: {message}"):
        load_quantized(folder)


@pytest.mark.parametrize(("int4", "format", "error"), [(False, None, 0), (True, "fp8", 0.03), (128, "int4", 0.09)])
def test_no_move_takes_an_accelerated_table(int4, format, error):
    model = qwen4()
    values = table_of(model).weight.float()
    keys = model.state_dict().keys()
    embedding = table_of(accelerate(model, int4=int4))
    table = embedding.weight
    if int4:
        assert table.format == format
    else:
        assert model.state_dict().keys() == keys and host_parameters(model) == {id(table)}
    model.to("meta", torch.float32)
    assert embedding.weight is table and table.device.type == "cpu"
    rows = embedding.rows(torch.arange(512))
    assert rows.dtype == torch.float32 and (rows - values).norm() <= error * values.norm()
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(embedding.rows(torch.arange(512), torch.empty(512, 160, dtype=dtype)), rows.to(dtype))


def test_keep_leaves_the_table_a_parameter(tmp_path):
    model = accelerate(qwen4(dtype=torch.float32), int4=True, keep="ngram_embedding")
    assert isinstance(table_of(model).weight, torch.nn.Parameter)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load_quantized(tmp_path)), logits_of(model))


def test_a_state_brings_its_table():
    first, second = (accelerate(qwen4(), int4=128) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert torch.equal(logits_of(second), logits_of(first))
    with pytest.raises(RuntimeError, match="the tensor shard_3.weight_scale is missing"):
        second.load_state_dict({key: each for key, each in first.state_dict().items() if "_3.weight_scale" not in key})


def test_a_compiled_model_leaves_its_graph_for_the_rows(published):
    embedding = table_of(load_quantized(published[0]))
    ids = torch.arange(5)
    assert torch.equal(torch.compile(lambda ids: 2 * embedding(ids + 1), backend="eager")(ids), 2 * embedding(ids + 1))
    with pytest.raises(ValueError, match="can't be exported"):
        torch.export.export(embedding, (ids,))


@pytest.mark.parametrize(
    ("flags", "options"),
    [((), {"int4": True}), (("--group-size", 128), {"int4": 128}), (("--keep", "ple"), {"int4": True, "keep": "ple"})],
    ids=["fp8", "int4", "kept"],
)
def test_quantize_gives_the_table_that_accelerate_does(tmp_path, flags, options):
    source = with_a_tower("Qwen4Exp")
    source.save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", "--out", tmp_path / "int4", *flags)
    model = load_quantized(tmp_path / "int4")
    assert torch.equal(logits_of(model), logits_of(accelerate(source, **options)))
    shards = [name for name in stored_in(tmp_path / "int4") if re.search(r"shard_\d+\.weight(_packed)?$", name)]
    assert len(shards) == SHARDS and shards[0].startswith(f"model.language_model.{TABLE}.")
    text = json.loads((tmp_path / "int4/config.json").read_text())["text_config"]
    assert text.get("ple_embedding_dtype") == (None if flags else "float8_e4m3fn")


_MEASURED = """
import re, sys, threading, time, torch, vllm_rocm
from pathlib import Path
from tests.cli.test_commands import run
from vllm_rocm._transformers.checkpoint.tables import writing

def held():
    return int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

def watch():
    while True:
        peaks.append(held())
        time.sleep(0.002)

def work(folder):
    run("quantize", folder / "dense", "--out", folder / "int4")
    model = vllm_rocm.load_quantized(folder / "int4", torch.float32)
    model(torch.arange(9)[None])
    model.save_pretrained(folder / "saved")
    torch.save(model, folder / "pickle")

writing._FILE_BYTES = 10**7
work(Path(sys.argv[1], "small"))
peaks = [held()]
threading.Thread(target=watch, daemon=True).start()
work(Path(sys.argv[1], "large"))
print(max(peaks) - peaks[0])
"""


@pytest.mark.slow
def test_a_large_table_is_never_held(tmp_path):
    qwen4().save_pretrained(tmp_path / "small/dense")
    large = qwen4(ngram_vocab_size_base=600_000, split_ngram_parts=128)
    large.save_pretrained(tmp_path / "large/dense")
    done = run_python(_MEASURED.replace("sys.argv[1]", repr(str(tmp_path))))
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) < table_of(large).weight.nbytes / 8
