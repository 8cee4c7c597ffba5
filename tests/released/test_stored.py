"""What users stored with a release opens whole. The releases themselves wrote these files."""

import io
import pickle
import pickletools

import pytest
import torch
from safetensors.torch import load_file

import vllm_rocm
from tests.generation import by_layer
from tests.released.test_released import DATA
from tests.support import assert_exact, run_python
from vllm_rocm import Fp8Weight, Int4Weight, Mxfp4Weight, _pickles

WEIGHTS = {"int4": Int4Weight, "fp8": Fp8Weight, "mxfp4": Mxfp4Weight}
MODELS = {
    "0.1.0": ["llama_int4", "gemma2", "qwen3_next"],
    "0.2.0": ["llama_int4", "gemma2", "qwen3_next", "llama_mixed", "gpt_oss", "mixtral_fp8", "olmo2"],
}


def load(name):
    return torch.load(DATA / name, weights_only=False)


def assert_gives_the_stored_logits(model, stored, name, device):
    """Returns the ops that ran."""
    with torch.no_grad(), vllm_rocm.trace() as calls:
        logits = model.to(device)(stored["ids"].to(device)).logits.cpu().float()
    expected = stored["logits"][name].float()
    assert (logits - expected).norm() <= 4 * torch.finfo(model.dtype).eps * expected.norm()
    return {call.op for call in calls}


def our_names_in(data):
    found = (argument for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL")
    return {name for name in found if name.startswith("vllm_rocm")}


def test_pickles_of_0_1_0():
    stored = torch.load(DATA / "pickles_0.1.0.pt", weights_only=False)
    assert type(stored["weight"]) is Int4Weight
    assert_exact(stored["weight"].dequantize(), stored["dequantized"])
    with torch.no_grad(), vllm_rocm.trace() as calls:
        torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])
    assert len(calls) == 2
    assert stored["route"] == vllm_rocm.Route("wvSplitK", "n <= 5")
    assert type(stored["plan"]) is type(vllm_rocm.plan_attention("gfx942", 64, torch.float16))


def test_a_pickled_weight_opens_in_a_fresh_process_and_as_a_safe_global():
    code = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False))"
    done = run_python(code, DATA / "int4_weight_0.1.0.pt")
    assert done.stdout.startswith("Int4Weight(shape=(16, 64), group_size=32"), done.stderr
    with torch.serialization.safe_globals([Int4Weight]):
        assert torch.load(DATA / "int4_weight_0.1.0.pt").shape == (16, 64)


def test_pickles_of_0_2_0():
    stored = load("pickles_0.2.0.pt")
    assert stored["route"] == vllm_rocm.Route("wvSplitK", "n <= 5")
    assert stored["plan"] == vllm_rocm.plan_attention("gfx942", 64, torch.float16)
    with vllm_rocm.trace() as calls:
        torch.testing.assert_close(stored["norm"](*stored["inputs"]), stored["y"], rtol=2e-3, atol=1e-3)
    assert len(calls) == 1


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_of_0_2_0_as_pickles_and_as_state(name):
    with torch.serialization.safe_globals(list(WEIGHTS.values())):
        stored = torch.load(DATA / "weights_0.2.0.pt")
    for weight in (stored["weights"][name], WEIGHTS[name].from_state_dict(stored["states"][name])):
        assert type(weight) is WEIGHTS[name]
        assert_exact(weight.dequantize(), stored["dequantized"][name])


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in MODELS for name in MODELS[version]])
def test_a_pickled_model_runs_and_is_pickled_again_through_one_function(one_backend, version, name):
    stored = load(f"models_{version}.pt")
    model = stored["models"][name]
    ops = assert_gives_the_stored_logits(model, stored, name, one_backend.device)
    assert ("paged_flash_attention" in ops) == ((version, name) != ("0.1.0", "qwen3_next"))  # That left it to torch.
    if version == "0.1.0":
        vllm_rocm.accelerate(model)
    with vllm_rocm.trace() as calls:
        model.generate(stored["ids"].to(one_backend.device), max_new_tokens=2)
    assert not by_layer(calls) and ("fused_linear" in {call.op for call in calls}) == (name != "olmo2")

    assert our_names_in(pickle.dumps(model, protocol=2)) == {"vllm_rocm._pickles restore"}
    assert_gives_the_stored_logits(pickle.loads(pickle.dumps(model)), stored, name, one_backend.device)


@pytest.mark.parametrize("version", MODELS)
def test_pickled_models_open_in_a_fresh_process(version):
    code = "import sys, torch; print(*torch.load(sys.argv[1], weights_only=False)['models'])"
    done = run_python(code, DATA / f"models_{version}.pt")
    assert done.stdout.split() == MODELS[version], done.stderr


@pytest.mark.parametrize("name", filter(str.islower, vllm_rocm.__all__))
def test_a_public_function_is_pickled_by_its_public_name(name):
    assert our_names_in(pickle.dumps(getattr(vllm_rocm, name), protocol=2)) == {f"vllm_rocm {name}"}


def test_the_functions_that_0_2_0_pickled():
    functions = pickle.loads((DATA / "functions_0.2.0.pickle").read_bytes())
    assert len(functions) == 17 and all(function is getattr(vllm_rocm, name) for name, function in functions.items())


def test_every_name_in_the_tables_resolves():
    for module, names in _pickles._OLD_NAMES.items():
        for name in names:
            assert callable(pickle.Unpickler(io.BytesIO()).find_class(f"vllm_rocm.{module}", name))
    for name, place in _pickles._PLACES.items():
        assert _pickles.name_of(_pickles._resolve(place)) == name


def test_a_new_pickle_of_a_weight_needs_only_its_class_to_be_allowed():
    stream = io.BytesIO()
    torch.save(Int4Weight.from_float(torch.randn(8, 32), 32), stream)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(stream.getvalue()))
    with torch.serialization.safe_globals([Int4Weight]):
        assert torch.load(io.BytesIO(stream.getvalue())).shape == (8, 32)


def test_a_class_from_a_later_release_is_named():
    with pytest.raises(ValueError, match="holds a LaterWeight.*upgrade vllm_rocm"):
        _pickles.restore("LaterWeight", None)


def test_an_int4_model_that_save_pretrained_wrote():
    folder = DATA / "int4_model_0.1.0"
    state = vllm_rocm.load_quantized(folder).state_dict()
    torch.testing.assert_close(dict(state), load_file(folder / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama_int4", "qwen3_next", "llama_mixed", "gpt_oss", "mixtral_fp8"])
def test_a_folder_that_0_2_0_saved(one_backend, name):
    stored = load("models_0.2.0.pt")
    model = vllm_rocm.load_quantized(DATA / "saved_0.2.0" / name)
    expected = stored["models"][name].state_dict()
    assert model.state_dict().keys() == expected.keys()
    for key, tensor in model.state_dict().items():
        assert torch.equal(tensor.float(), expected[key].float()), key
    assert_gives_the_stored_logits(model, stored, name, one_backend.device)
