"""The ways to name a model: a file, a split file, a folder or a repository with a type, and `gguf_file`."""

import pytest
import torch

from tests.support import run_python
from tests.transformers.gguf.cases import logits_of
from tests.transformers.gguf.hub import served
from vllm_rocm import load_quantized
from vllm_rocm._transformers.gguf.locations import locate

_FIRST = "m-00001-of-00003.gguf"
_PUBLISHED = (
    "README.md", "mmproj-F16.gguf", "mtp-M-Q8_0.gguf", "imatrix.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf", "M-Q6_K.gguf", "M-Q6_K_L.gguf", "M-IQ4_XS.gguf", "M.q5_0.gguf", "M-BF16.gguf", "M-Q8_0.gguf",
    "Q5_K_M/M-Q5_K_M-00001-of-00002.gguf", "Q5_K_M/M-Q5_K_M-00002-of-00002.gguf", "A-Q2_K.gguf", "B-Q2_K.gguf",
    "M-Q3_K_S-imat.gguf",
)  # fmt: skip


@pytest.fixture
def split(tmp_path, contents):
    contents.write(tmp_path / "m.gguf", split_max_tensors=12)
    return tmp_path / _FIRST


def test_every_name_gives_the_same_model(tmp_path, split, contents):
    whole = contents.write(tmp_path / "whole-Q8_0.gguf")
    expected = logits_of(load_quantized(whole))
    (tmp_path / "sha256-1f").symlink_to(whole)  # Ollama's files have no suffix.
    for name in (str(whole), split, tmp_path / "sha256-1f", f"{tmp_path}:Q8_0"):
        assert torch.equal(logits_of(load_quantized(name)), expected)
    assert torch.equal(logits_of(load_quantized(tmp_path, gguf_file=_FIRST)), expected)


def test_a_split_file_whose_first_part_has_no_tensors(tmp_path, contents):
    contents.write(tmp_path / "m.gguf", split_max_tensors=20, small_first_shard=True)
    whole = load_quantized(contents.write(tmp_path / "whole.gguf"))
    assert torch.equal(logits_of(load_quantized(tmp_path / _FIRST)), logits_of(whole))


def test_the_wrong_part_of_a_split_file(tmp_path, split):
    second, third = (tmp_path / f"m-0000{number}-of-00003.gguf" for number in (2, 3))
    with pytest.raises(ValueError, match="it is part 2 of a split file; name the first"):
        load_quantized(second)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ValueError, match=f"in its part {third.name}: its key split.no is 1"):
        load_quantized(split)
    with pytest.raises(ValueError, match="its name must end with -00001-of-00003.gguf"):
        load_quantized(split.rename(tmp_path / "renamed.gguf"))


def test_a_file_that_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no file .*none.gguf"):
        load_quantized(tmp_path / "none.gguf")
    with pytest.raises(FileNotFoundError, match="there is no file .*none.gguf"):
        load_quantized(tmp_path, gguf_file="none.gguf")
    with pytest.raises(FileNotFoundError, match="none is not a folder"):
        load_quantized(f"{tmp_path}/none:Q4_0")


@pytest.fixture
def published(tmp_path):
    for name in _PUBLISHED:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("Q4_K_M", "M-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("q6_k", "M-Q6_K.gguf"),
        ("Q5_0", "M.q5_0.gguf"),
        ("Q8_0", "M-Q8_0.gguf"),
        ("Q5_K_M", "Q5_K_M/M-Q5_K_M-00001-of-00002.gguf"),
        ("Q3_K_S", "M-Q3_K_S-imat.gguf"),
    ],
)
def test_a_type_chooses_one_file(published, kind, name):
    assert locate(f"{published}:{kind}") == published / name


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("F16", "has no F16 file; it has A-Q2_K.gguf, B-Q2_K.gguf, M-BF16.gguf"),
        ("Q4_XS", "has no Q4_XS file"),
        ("Q4_K", "has no Q4_K file"),
        ("Q2_K", "has several Q2_K files: A-Q2_K.gguf, B-Q2_K.gguf; name one"),
    ],
)
def test_a_type_that_chooses_no_one_file(published, kind, message):
    with pytest.raises(FileNotFoundError, match=message):
        locate(f"{published}:{kind}")


@pytest.fixture
def hub(tmp_path, contents):
    folder = tmp_path / "served"
    (folder / "Q8_0").mkdir(parents=True)
    contents.write(folder / "Q8_0/m-Q8_0.gguf", split_max_tensors=20)
    contents.write(folder / "m-Q4_0.gguf")
    with served(folder) as address_and_sent:
        yield address_and_sent


_FROM_THE_HUB = """
import sys, vllm_rocm
for name, _, file in (argument.partition(" ") for argument in sys.argv[1:]):
    try:
        print(type(vllm_rocm.load_quantized(name, gguf_file=file or None).lm_head.weight).__name__)
    except FileNotFoundError as error:
        print(error)
"""


def test_a_hub_name_downloads_only_its_own_parts_and_then_works_offline(tmp_path, hub):
    address, sent = hub

    def lines_of(*names, offline="0"):
        settings = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": offline}
        done = run_python(_FROM_THE_HUB, *names, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1", **settings)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    parts = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    typed, named, absent, other, plain = lines_of(
        "owner/repo:Q8_0", f"owner/repo {parts[0]}", "owner/repo:Q6_K", "owner/other:Q8_0", "owner/repo"
    )
    assert typed == named == "BlockWeight" and sent == parts
    assert absent == f"owner/repo has no Q6_K file; it has {parts[0]}, m-Q4_0.gguf"
    assert other.startswith("owner/other is not a folder, and the hub did not give it")
    assert "as in owner/repo:Q4_K_M" in plain
    cached, uncached = lines_of("owner/repo:Q8_0", "owner/other:Q8_0", offline="1")
    assert cached == "BlockWeight" and "the hub did not give it" in uncached and sent == parts
