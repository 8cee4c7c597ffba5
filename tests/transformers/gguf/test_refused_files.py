"""A file that is damaged, or that would compute something else, is refused in one line that names the cause."""

import gc
import os
import struct
import weakref

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType

from tests.support import run_python
from tests.transformers.gguf.cases import source_model
from tests.transformers.gguf.converter import converted, tokenizer_keys
from vllm_rocm import load_quantized, load_tokenizer
from vllm_rocm._transformers.gguf import loading
from vllm_rocm._transformers.gguf.header import read_header

_LAST = "output.weight"
# The cap is on what the process has beyond its imports and the model's code.
_UNDER_A_CAP = """
import resource, sys, time, vllm_rocm
vllm_rocm.load_quantized(sys.argv[1])
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (256 << 20),) * 2)
for file in sys.argv[2:]:
    start = time.process_time()
    try:
        vllm_rocm.load_quantized(file)
    except ValueError as error:
        print(error if time.process_time() - start < 2 else "slow")
"""


@pytest.fixture
def refusal(monkeypatch):
    """The message for a file, of whose weights none may be read."""

    def message_of(path):
        monkeypatch.setattr(loading, "_read", lambda *_: pytest.fail("a weight was read"))
        with pytest.raises(ValueError) as caught:
            load_quantized(path)
        message = str(caught.value)
        assert message.startswith(f"can't load {path}: ") and message.isprintable()
        return message

    return message_of


def patched(data, position, layout, value):
    return data[:position] + struct.pack(layout, value) + data[position + struct.calcsize(layout) :]


def after(data, name):
    """The position that follows the name of a key or a tensor."""
    stored = struct.pack("<Q", len(name)) + name.encode()
    return data.index(stored) + len(stored)


def with_field(data, field, value):
    """Of the last matrix."""
    offset, layout = {"dimensions": (0, "<I"), "k": (4, "<Q"), "type": (20, "<I"), "start": (24, "<Q")}[field]
    return patched(data, after(data, _LAST) + offset, layout, value)


def test_the_header_is_what_the_gguf_package_reads(path, contents):
    contents.keys |= tokenizer_keys()
    header = read_header(contents.write(path))
    theirs = gguf.GGUFReader(path)
    keys = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in header.keys.items()}
    assert keys == {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert [(each.name, each.shape[::-1], each.type, each.start, each.nbytes) for each in header.tensors] == [
        (each.name, tuple(each.shape), each.tensor_type.name, each.data_offset, each.n_bytes) for each in theirs.tensors
    ]


DAMAGE = {
    "cut short": (lambda data: data[:-40], "so it is cut short or damaged"),
    "cut in the header": (lambda data: data[:300], "its header runs past its end, at 300 bytes"),
    "empty": (lambda data: b"", "does not start with GGUF"),
    "a web page": (lambda data: b"<!DOCTYPE html>", "does not start with GGUF"),
    "a pointer": (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "a later version": (lambda data: patched(data, 4, "<I", 4), "its GGUF version is 4"),
    "2^40 tensors": (lambda data: patched(data, 8, "<Q", 2**40), f"claims {2**40} tensors"),
    "2^40 keys": (lambda data: patched(data, 16, "<Q", 2**40), f"claims {2**40} keys"),
    "a key of 2^40 bytes": (lambda data: patched(data, 24, "<Q", 2**40), "runs past its end"),
    "2^40 tokens": (
        lambda data: patched(data, after(data, "tokenizer.ggml.tokens") + 8, "<Q", 2**40),
        f"claims {2**40} strings",
    ),
    "2^40 numbers": (
        lambda data: patched(data, after(data, "tokenizer.ggml.token_type") + 8, "<Q", 2**40),
        "runs past its end",
    ),
    "2^30 layers": (
        lambda data: patched(data, after(data, "llama.block_count") + 4, "<I", 2**30),
        f"llama.block_count is {2**30}",
    ),
    "a hidden size of 2^29": (
        lambda data: patched(data, after(data, "llama.embedding_length") + 4, "<I", 2**29),
        f"token_embd.weight is [96, 256], and the file's keys make it [96, {2**29}]",
    ),
    "an offset past the end": (lambda data: with_field(data, "start", 2**62), f"{_LAST} ends at byte"),
    "an offset into another tensor": (lambda data: with_field(data, "start", 0), "overlaps"),
    "an odd offset": (lambda data: with_field(data, "start", 7), "no multiple of 32"),
    "rows of 2^40": (lambda data: with_field(data, "k", 2**40), f"{_LAST} ends at byte"),
    "rows of no whole blocks": (lambda data: with_field(data, "k", 250), "expected rows of Q8_0's blocks of 32"),
    "2^31 dimensions": (lambda data: with_field(data, "dimensions", 2**31), f"has {2**31} dimensions"),
}


def test_damage(tmp_path, path, contents):
    """It gets one line, at once, under a memory cap."""
    contents.keys |= tokenizer_keys()
    data = contents.write(path).read_bytes()
    expected = {}
    for name, (damaged, message) in DAMAGE.items():
        (tmp_path / f"{name}.gguf").write_bytes(damaged(data))
        expected[f"{name}.gguf"] = message
    contents.write(tmp_path / "swapped.gguf", endianess=gguf.GGUFEndian.BIG)
    expected["swapped.gguf"] = "it is big-endian"
    contents.write(tmp_path / "split.gguf", split_max_tensors=12)
    (tmp_path / "split-00002-of-00003.gguf").unlink()
    expected["split-00001-of-00003.gguf"] = "its part split-00002-of-00003.gguf is missing"
    done = run_python(_UNDER_A_CAP, path, *(tmp_path / name for name in expected))
    assert done.returncode == 0, done.stderr
    for line, (name, message) in zip(done.stdout.splitlines(), expected.items(), strict=True):
        assert line.startswith(f"can't load {tmp_path / name}: ") and message in line


def test_any_changed_byte_of_a_header_loads_or_is_refused(path):
    contents = converted(source_model("qwen3_5_moe_text", vocab_size=264)).quantized("Q8_0")
    contents.keys |= tokenizer_keys()
    contents.write(path)
    end = min(tensor.start for tensor in read_header(path).tensors)
    refused = 0
    with path.open("r+b", buffering=0) as stream:
        for position, value in zip(
            torch.randint(end, (150,)).tolist(), torch.randint(256, (150,)).tolist(), strict=True
        ):
            original = os.pread(stream.fileno(), 1, position)
            os.pwrite(stream.fileno(), bytes([value]), position)
            try:
                load_tokenizer(path)
                load_quantized(path)
            except ValueError:
                refused += 1
            os.pwrite(stream.fileno(), original, position)
    assert refused > 100


@pytest.mark.parametrize(
    ("number", "name"), [(35, "TQ2_0"), (40, "NVFP4"), (15, "Q8_K"), (26, "I32"), (42, "Q2_0"), (31, "number 31")]
)
def test_another_type_is_refused_by_name_before_anything_is_read(path, contents, refusal, number, name):
    path.write_bytes(with_field(contents.write(path).read_bytes(), "type", number))
    assert f"{_LAST} has the type {name}, which is unsupported" in refusal(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("prism.hadamard.block_size", 128, "its key prism.hadamard.block_size may change what the model computes"),
        ("llama.attention.temperature_scale", 0.1, "its key llama.attention.temperature_scale may change"),
        ("llama.attention.clamp_kqv", 8.0, "its key llama.attention.clamp_kqv may change"),
        ("llama.use_parallel_residual", True, "its key llama.use_parallel_residual may change"),
        ("llama.attention.causal", False, "its key llama.attention.causal is False; expected True"),
        ("llama.rope.scaling.type", "dynamic", "its key llama.rope.scaling.type is 'dynamic'"),
        ("llama.rope.scaling.attn_factor", 2.0, "its key llama.rope.scaling.attn_factor is 2.0"),
        ("{}.rope.dimension_count", 32, "its key llama.rope.dimension_count is 32"),
        ("{}.attention.head_count_kv", [2, 4], "its key llama.attention.head_count_kv is [2, 4]"),
        ("{}.attention.layer_norm_rms_epsilon", float("nan"), "layer_norm_rms_epsilon is nan"),
        ("{}.block_count", "2", "its key llama.block_count is '2'"),
        ("general.type", "adapter", "its general.type is 'adapter'"),
    ],
)
def test_a_key_changes_the_maths(path, contents, refusal, key, value, message):
    contents.keys[key] = value
    assert message in refusal(contents.write(path))


@pytest.mark.parametrize(
    "name", ["blk.0.attn_q.scale", "blk.1.attn_sinks.weight", "blk.2.attn_norm.weight", "output.bias"]
)
def test_a_tensor_that_we_have_no_place_for(path, contents, refusal, name):
    contents.tensors[name] = np.ones(256, np.float32)
    assert f"a llama model has no place for 1 of its tensors, such as {name}" in refusal(contents.write(path))


def test_keys_that_only_say_who_made_the_file_are_harmless(path, contents):
    plain = load_quantized(contents.write(path)).config.to_dict()
    contents.keys |= {
        "general.quantized_by": "Someone",
        "quantize.imatrix.chunks_count": 9,
        "mradermacher.version": "2",
    }
    assert load_quantized(contents.write(path)).config.to_dict() == plain


def test_a_missing_tensor_or_key(path, contents, refusal):
    del contents.tensors["blk.1.ffn_up.weight"]
    assert "it has no tensor blk.1.ffn_up.weight" in refusal(contents.write(path))
    del contents.keys["{}.embedding_length"]
    assert "it has no key llama.embedding_length" in refusal(contents.write(path))


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("mamba", "its architecture is 'mamba', which is unsupported"), ("clip", "it is an mmproj file, for images")],
)
def test_another_architecture(path, contents, refusal, architecture, message):
    contents.architecture = architecture
    assert message in refusal(contents.write(path))


def test_a_files_text_stays_text(path, contents, refusal):
    contents.tensors["\x1b[2J\nblk"] = np.ones(4, np.float32)
    assert "such as \\x1b[2J blk" in refusal(contents.write(path))


def test_what_is_no_regular_file(path, refusal):
    os.mkfifo(path)
    assert "it is not a regular file" in refusal(path)


@pytest.mark.parametrize("name", ["blk.1.ffn_norm.weight", "blk.1.ffn_down.weight"])
def test_a_value_that_is_not_finite_leaves_nothing_behind(path, contents, monkeypatch, name):
    if name.endswith("norm.weight"):
        contents.tensors[name][5] = np.nan
    else:
        blocks, kind = contents.tensors[name]
        assert kind == GGMLQuantizationType.Q8_0
        blocks[3, :2] = np.float16([np.inf]).view(np.uint8)
    read = loading._read
    made = weakref.WeakValueDictionary()
    monkeypatch.setattr(loading, "_read", lambda *given: made.setdefault(given[1].key, read(*given)))
    with pytest.raises(ValueError, match=f"{name}: .*(not finite|NaN or infinite)") as caught:
        load_quantized(contents.write(path))
    gc.collect()
    assert caught.traceback and not made


def test_a_file_that_shrinks_while_it_is_read(path, contents, monkeypatch):
    read = loading._read
    monkeypatch.setattr(loading, "_read", lambda *given: os.truncate(path, 4096) or read(*given))
    with pytest.raises(ValueError, match="token_embd.weight: the file was cut short while it was being read"):
        load_quantized(contents.write(path))
