"""A tiny hybrid with a trained MTP layer, whose drafts are really accepted and really rejected."""

import pytest
import torch
import torch.nn.functional as F
from transformers.modeling_layers import MtpModel

import vllm_rocm
from tests.checkpoints import edit_tensors
from tests.decode.drafts.support import CONSTANT, generate
from tests.models import tiny

WORDS = 12
LETTERS = 5
VOCABULARY = 2 + WORDS * LETTERS
NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def sentences(count, words=6):
    """Each word has a fixed spelling. It is followed by the next word or by the one after that."""
    chosen = (torch.randint(WORDS, (count, 1)) + torch.randint(1, 3, (count, words)).cumsum(1)) % WORDS
    return (2 + LETTERS * chosen[..., None] + torch.arange(LETTERS)).flatten(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
    model = tiny("Qwen3_5Text", torch.float32, **sizes, num_mtp_layers=1, mtp_layer_types=["full_attention"])
    both = torch.nn.ModuleList([model, layer := MtpModel(model, 1)]).requires_grad_()
    optimizer = torch.optim.Adam(both.parameters(), 5e-3)
    with torch.enable_grad():
        for _ in range(60):
            ids = sentences(8)
            hidden = model.model(ids[:, :-2], use_cache=False).last_hidden_state
            positions = torch.arange(hidden.shape[1])[None]
            later = layer.forward_layer(0, hidden, positions, None, input_ids=ids[:, 1:-1])
            optimizer.zero_grad()
            logits = model.lm_head(torch.cat([hidden, later]))
            F.cross_entropy(logits.mT, torch.cat([ids[:, 1:-1], ids[:, 2:]])).backward()
            optimizer.step()
    folder = tmp_path_factory.mktemp("toy")
    vllm_rocm.accelerate(model.requires_grad_(False).half(), int4=32).save_pretrained(folder)
    parts = ((*key.partition("."), tensor) for key, tensor in layer.layers[0].state_dict().items())
    edit_tensors(folder, {f"mtp.{NAMES[part]}.{rest}": tensor.half() for part, _, rest, tensor in parts})
    return folder


def seeded(model, ids, new_tokens, **options):
    torch.manual_seed(3)
    return generate(model, ids, new_tokens, **options)


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"do_sample": True, "top_p": 0.9, "temperature": 1.5}], ids=str
)
def test_the_text_is_the_same_in_far_fewer_passes(one_backend, folder, options):
    model = vllm_rocm.load_quantized(folder, device=one_backend.device)
    ids = sentences(1, 2).to(one_backend.device)
    plain = seeded(model, ids, 40, use_mtp=False, **options)
    run = seeded(model, ids, 40, **options)
    assert torch.equal(run.output.sequences, plain.output.sequences)
    assert sum(run.accepted) >= 20


def test_drafts_are_also_rejected_and_sharing_the_noise_makes_that_rare(one_backend, folder, monkeypatch):
    model = vllm_rocm.load_quantized(folder, device=one_backend.device)
    ids = sentences(1, 2).to(one_backend.device)
    options = CONSTANT | {"do_sample": True, "temperature": 2.0, "num_assistant_tokens": 3}
    shared = seeded(model, ids, 120, **options)
    monkeypatch.setattr(
        "vllm_rocm._transformers.generate.trials.Trials._choose_draft", lambda _, __, logits: logits.argmax(1, True)
    )
    greedy = seeded(model, ids, 120, **options)
    assert torch.equal(shared.output.sequences, greedy.output.sequences)
    assert min(shared.accepted[:-1]) < 3 == max(shared.accepted)
    assert len(shared.accepted) < 0.85 * len(greedy.accepted)


def test_lookup_and_the_layer_take_turns(one_backend, folder):
    model = vllm_rocm.load_quantized(folder, device=one_backend.device)
    ids = sentences(2, 2).to(one_backend.device)
    run = generate(model, ids, 70, use_mtp=True, prompt_lookup_num_tokens=7, num_assistant_tokens=2)
    assert torch.equal(run.output.sequences, generate(model, ids, 70, use_mtp=False).output.sequences)
    assert {"from the MTP layer", "from a match of 4"} <= set(run.reasons("draft_accepted"))
