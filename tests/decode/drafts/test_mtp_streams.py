"""The MTP layer of a model with hyper-connections, held to transformers' own."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

import vllm_rocm
from tests.checkpoints import edit_config
from tests.decode.cases import dequantized
from tests.decode.drafts.support import CONSTANT, COUNTING, assert_same_output, generate
from tests.generation import prompt
from tests.models import tiny

F16 = torch.float16
THREE = CONSTANT | {"num_assistant_tokens": 3}
LAYERS = ["linear_attention", "indexed_attention"]
pytestmark = pytest.mark.filterwarnings("error:vllm_rocm. the MTP")


def write_folder(folder, model, extras):
    """The model's last layer becomes the MTP layer."""
    model.save_pretrained(folder)
    tensors = {key: each.clone() for file in folder.glob("*.safetensors") for key, each in load_file(file).items()}
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    renamed = {key.replace("model.layers.2.", "mtp.layers.0."): each for key, each in tensors.items()}
    save_file(renamed | extras, folder / "model.safetensors")
    edit_config(folder, num_hidden_layers=2, layer_types=LAYERS, num_mtp_layers=1, mtp_layer_types=LAYERS[1:])
    return folder


def other_tensors():
    shapes = {
        "pre_fc_norm_embedding": [128],
        "pre_fc_norm_hidden": [512],
        "fc_embedding": [128, 128],
        "fc_hidden": [128, 128],
        "hyper_connection_mixer.hc_norm": [512],
        "hyper_connection_mixer.input_mix_weight_down": [32, 512],
        "hyper_connection_mixer.input_mix_weight_up": [512, 32],
    }
    return {f"mtp.{name}.weight": torch.randn(shape) * (0.1 if shape[1:] else 0.3) for name, shape in shapes.items()}


def streams_before(mixer, run):
    found = []
    with mixer.register_forward_pre_hook(lambda _, arguments: found.append(arguments[0])):
        result = run()
    return found[0], result


@torch.no_grad()
def their_logits(stock, layer, ids, count):
    """As in vLLM, a later draft takes the layer's own streams as its hidden state."""
    hidden, _ = streams_before(stock.model.hyper_connection_mixer, lambda: stock(ids[:, : ids.shape[1] - count - 1]))
    for _ in range(count + 1):
        positions = torch.arange(1, hidden.shape[1] + 1)[None]
        run = lambda: layer.forward_layer(0, hidden, positions, None, input_ids=ids[:, positions[0]])  # noqa: B023, E731
        streams, mixed = streams_before(layer.layers[0].hyper_connection_mixer, run)
        hidden = torch.cat([hidden, streams[:, -1:]], 1)
    return stock.lm_head(mixed[0, -1])


@pytest.mark.parametrize(("family", "is_int4"), [("Qwen4ExpText", True), ("Qwen4MoeText", False), ("Qwen4Text", False)])
def test_its_logits_are_those_of_transformers_layer(one_backend, tmp_path, drafted, family, is_int4):
    source = tiny(family, torch.float32, num_hidden_layers=3, layer_types=[*LAYERS, LAYERS[1]])
    extras = other_tensors()
    options = THREE | COUNTING
    if is_int4:
        rounded = vllm_rocm.accelerate(copy.deepcopy(source).half(), int4=32)
        model = vllm_rocm.load_quantized(write_folder(tmp_path / "int4", rounded, extras), F16, one_backend.device)
        dequantized(rounded, source)
    folder = write_folder(tmp_path / "dense", source, extras)
    if not is_int4:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=F16)
        vllm_rocm.accelerate(model.to(one_backend.device))
        options = options | {"use_mtp": True}
    ids = prompt(one_backend.device)
    run = generate(model, ids, 7, eos_token_id=None, **options)
    assert not run.reasons("torch") and run.accepted == [3, 1]
    assert_same_output(run.output, generate(model, ids, 7, eos_token_id=None, use_mtp=False, **COUNTING).output)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    layer = MtpModel.from_pretrained(stock)
    for text, count, logits in drafted:
        wanted = their_logits(stock, layer, text, count)
        assert (logits[0] - wanted).norm() <= 0.02 * wanted.norm()
