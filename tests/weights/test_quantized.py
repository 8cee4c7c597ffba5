"""What every format does as a module."""

import copy
import io
import itertools
import pickle

import pytest
import safetensors.torch
import torch

from tests.support import assert_exact
from vllm_rocm import Fp8Weight, Int4Weight, Mxfp4Weight, linear
from vllm_rocm._weights import tiling

KINDS = (Int4Weight, Fp8Weight, Mxfp4Weight)
each_kind = pytest.mark.parametrize("kind", KINDS)


def random(kind, magnitude=1.0, m=136):
    return kind.from_float(torch.randn(m, 256) * magnitude)


def assert_same_state(weight, state):
    for name, tensor in weight.state_dict().items():
        assert tensor.dtype == state[name].dtype
        assert torch.equal(tensor.view(torch.uint8), state[name].view(torch.uint8))


@each_kind
def test_no_cast_changes_the_tensors(kind):
    weight = random(kind)
    before = copy.deepcopy(weight.state_dict())
    torch.nn.Sequential(weight).half().to(torch.bfloat16).double().float().type(torch.int8)
    assert_same_state(weight, before)


@each_kind
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_through_safetensors(tmp_path, kind, assign):
    source = Fp8Weight.from_float(torch.randn(136, 256) * 1e6, block=True) if kind is Fp8Weight else random(kind, 1e6)
    safetensors.torch.save_file(source.state_dict(), tmp_path / "w.safetensors")
    state = safetensors.torch.load_file(tmp_path / "w.safetensors")
    target = random(kind)
    target.load_state_dict(state, assign=assign)
    for loaded in (target, kind.from_state_dict(state), pickle.loads(pickle.dumps(source)), copy.deepcopy(source)):
        assert_exact(loaded.dequantize(), source.dequantize())
        assert loaded._packed().exceeds_fp16 is True


@each_kind
def test_a_weight_opens_as_a_safe_global(tmp_path, kind):
    weight = random(kind)
    torch.save([weight, weight.state_dict()], tmp_path / "w.pt")
    with torch.serialization.safe_globals([kind]):
        assert_same_state(*torch.load(tmp_path / "w.pt"))


@each_kind
def test_a_later_version_or_another_shape_is_refused_whole(kind):
    target = random(kind)
    before = copy.deepcopy(target.state_dict())
    later = random(kind).state_dict() | {"format_version": torch.tensor([2], dtype=torch.int32)}
    for state, message in ((later, "version is 2, .* upgrade"), (random(kind, m=8).state_dict(), r"has shape \[8, ")):
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(state)
    assert_same_state(target, before)


@pytest.mark.parametrize(("kind", "other"), list(itertools.permutations(KINDS, 2)))
def test_one_format_never_passes_for_another(kind, other):
    state = random(other).state_dict()
    with pytest.raises(ValueError, match="the state has no tensor|codes has dtype"):
        kind.from_state_dict(state)
    with pytest.raises(RuntimeError, match="the state has no tensor|codes has dtype"):
        random(kind).load_state_dict(state, strict=False)


@pytest.mark.parametrize(
    ("kind", "within", "beyond"), [(Int4Weight, 4366, 4367), (Fp8Weight, 146, -147), (Mxfp4Weight, 140, 141)]
)
def test_a_weight_knows_whether_it_could_overflow_fp16(kind, within, beyond):
    weight = random(kind)
    for scale, expected in ((within, False), (beyond, True)):
        scales = weight.scales.clone() if kind is Mxfp4Weight else weight.scales.float().clone()
        scales[-1, -1] = scale
        weight.load_state_dict(weight.state_dict() | {"scales": scales})
        assert weight._packed().exceeds_fp16 is expected
    assert pickle.loads(pickle.dumps(weight))._packed().exceeds_fp16 is True
    blank = copy.deepcopy(weight).to("meta")
    assert kind.from_state_dict(blank.state_dict())._packed().exceeds_fp16 is False


@each_kind
def test_dequantizing_compiles_and_needs_no_values(kind):
    weight = Fp8Weight.from_float(torch.randn(136, 256), block=True) if kind is Fp8Weight else random(kind)
    compiled = torch.compile(lambda: weight._packed().dequantize(torch.float16), backend="aot_eager", fullgraph=True)
    assert_exact(compiled(), weight._packed().dequantize(torch.float16))
    assert weight.to("meta").dequantize().shape == (136, 256)


@each_kind
def test_a_weight_reads_as_its_values_and_is_read_only(kind):
    weight = random(kind)
    x = torch.randn(256, 3)
    torch.testing.assert_close(weight @ x, weight._packed().dequantize(torch.float32) @ x)
    compiled = torch.compile(lambda: weight.T.sum() + weight.scales.sum(), backend="eager", fullgraph=True)
    assert_exact(compiled(), weight.T.sum() + weight.scales.sum())
    with pytest.raises(TypeError, match="read-only"):
        torch.nn.init.normal_(weight)


@each_kind
def test_a_write_to_a_copy_of_the_scales_is_refused(kind):
    weight = random(kind)
    for write in (
        lambda scales: scales.mul_(2),
        lambda scales: scales[0].zero_(),
        lambda scales: scales.__imul__(2),
        lambda scales: scales.data.zero_(),
        lambda scales: scales.detach().zero_(),
        lambda scales: scales.flatten().zero_(),
        lambda scales: next(iter(scales)).zero_(),
        lambda scales: setattr(scales, "data", scales.clone().zero_()),
    ):
        with pytest.raises(TypeError, match="read-only; use load_state_dict"):
            write(weight.scales)


def test_a_shallow_copy_follows_a_load_of_other_scales():
    weight = Int4Weight.from_float(torch.randn(32, 128).half())
    twin = copy.copy(weight)
    other = Int4Weight.from_float(torch.randn(32, 128).bfloat16(), 32)
    weight.load_state_dict(other.state_dict())
    assert_exact(twin.dequantize(), other.dequantize())


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Product(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return linear(x, self.weight)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, x: torch.inference_mode()(model),
        lambda model, x: torch.compile(lambda x: linear(x, model.weight), backend="eager", fullgraph=True),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["inference mode", "compile", "export"],
)
def test_an_unpickled_weight_makes_its_tiles_at_its_first_use(monkeypatch, wrap, is_zip):
    model = Product(random(Int4Weight))
    x = torch.randn(2, 256).half()
    with monkeypatch.context() as during_the_load:
        during_the_load.delattr(tiling, "to_tiles")
        loaded = reloaded(model, _use_new_zipfile_serialization=is_zip)
    assert_exact(wrap(loaded, x)(x), model(x))
    loaded.load_state_dict(model.state_dict())


def test_a_weight_on_a_full_card_is_saved_from_the_host_and_loads_onto_the_card(monkeypatch):
    weight = random(Int4Weight)
    state = weight.state_dict()
    copy_to = Int4Weight._row_major

    def on_a_full_card(self, device):
        if device != "cpu":
            raise torch.OutOfMemoryError
        return copy_to(self, device)

    file = io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(Int4Weight, "_row_major", on_a_full_card)
        patch.setattr(Int4Weight, "device", torch.device("cuda:3"))
        torch.save(weight, file)
    places = []
    loaded = torch.load(io.BytesIO(file.getvalue()), lambda data, at: places.append(at) or data, weights_only=False)
    assert set(places) == {"cuda:3"}
    assert_same_state(loaded, state)


def test_loaded_scales_reach_the_kernels_and_leave_the_tiles_where_they_are(one_backend):
    weight = Fp8Weight.from_float(torch.ones(256, 256)).to(one_backend.device)
    address = weight._packed().data.data_ptr()
    weight.load_state_dict(weight.state_dict() | {"scales": weight.scales * 2**17})
    x = torch.full((160, 256), 2.0**-12, dtype=torch.float16, device=one_backend.device)
    assert linear(x, weight).unique().tolist() == [2**13]
    assert weight._packed().data.data_ptr() == address


@each_kind
def test_a_weight_holds_its_bytes_once_and_shares_none(kind):
    state = random(kind, m=144).state_dict()
    weight = kind.from_state_dict(state)
    before = copy.deepcopy(state)
    for tensor in (*state.values(), *weight.state_dict().values()):
        tensor.view(torch.uint8).zero_()
    assert_same_state(weight, before)
    assert sum(each.nbytes for each in weight.buffers()) <= 1.03 * sum(each.nbytes for each in before.values())
