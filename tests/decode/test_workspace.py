"""What the decoder keeps between calls is reused, bounded and never stale."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import transformers

import vllm_rocm
from tests.generation import assert_as_accurate, assert_same_cache, forced, fused, pair, prompt
from tests.support import needs_gpu
from vllm_rocm._decode import schedule, workspace
from vllm_rocm._decode.cache import paged
from vllm_rocm._runtime import library
from vllm_rocm._transformers.generate.fused_steps import WORKSPACES

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 10}


@pytest.fixture
def small_growth(monkeypatch):
    monkeypatch.setattr(workspace, "_MAX_GROWTH", 4)
    monkeypatch.setattr(schedule, "_SCHEDULED_STEPS", 3)


def logits_of(model, ids, **options):
    return torch.stack(fused(model, ids, **options).logits)


@pytest.mark.parametrize("kept", [True, False], ids=["kept", "handed over"])
def test_the_cache_grows_with_the_context_and_a_window_wraps(one_backend, small_growth, monkeypatch, kept):
    monkeypatch.setattr(workspace.Workspace, "is_worth_keeping", lambda _: kept)
    model, stock = pair("Gemma3Text", one_backend.device, **MIXED)
    stop = [lambda ids, _: torch.full((2,), ids.shape[1] == 25, device=ids.device)]
    output = fused(model, prompt(one_backend.device, 2, 3), 10**6, stopping_criteria=stop)
    assert [len(k.data) for k, _ in WORKSPACES[model].kv_buffers] == ([10, 28] if kept else [])
    fused(model, prompt(one_backend.device, 2, 3), 2)
    assert WORKSPACES[model].positions == 4 * kept
    assert_same_cache(output.cache, assert_as_accurate(output, stock).cache)


def test_a_second_call_reuses_the_cache_and_sees_nothing_of_the_first(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device, 2, 1)
    fresh = logits_of(copy.deepcopy(model), ids)
    mask = torch.tensor([[0] * 5 + [1] * 4, [1] * 9], device=ids.device)
    fused(model, prompt(one_backend.device, 2, 9), attention_mask=mask)
    inputs = WORKSPACES[model].inputs
    for pages, _ in inputs.caches:
        pages.k.fill_(torch.nan)
        pages.v.fill_(torch.nan)
    assert torch.equal(logits_of(model, ids), fresh)
    assert WORKSPACES[model].inputs is inputs


@needs_gpu
def test_a_second_call_only_replays():
    model, _ = pair(device="cuda")
    for expected in (4, 2):  # So short a prompt takes the decode kernel too.
        with library.launches() as launches:
            fused(model, prompt("cuda"), 9)
        assert sum(launch.kernel.startswith("decode_attention") for launch in launches) == expected


@needs_gpu
def test_the_next_step_is_queued_before_a_token_is_read(monkeypatch):
    events = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (events.append("step"), replay(graph)))
    streamer = transformers.generation.BaseStreamer()
    streamer.put = lambda _: events.append("token")
    streamer.end = lambda: None
    fused(pair(device="cuda")[0], prompt("cuda"), 4, streamer=streamer)
    assert events[1:] == ["token", "step", "step", "token", "step", "token", "token"]


@needs_gpu
@pytest.mark.parametrize("failures", [1, 2])
def test_a_capture_that_runs_out_of_memory_is_tried_again_and_then_left_out(monkeypatch, recwarn, failures):
    model, _ = pair(device="cuda")
    ids = prompt("cuda")
    expected = logits_of(copy.deepcopy(model), ids)
    step = schedule.forward
    captures = iter(range(100))

    def short_of_memory(*args):
        logits = step(*args)
        if torch.cuda.is_current_stream_capturing() and next(captures) < failures:
            torch.empty(2**50, device="cuda")
        return logits

    monkeypatch.setattr(schedule, "forward", short_of_memory)
    for _ in range(2):
        assert torch.equal(logits_of(model, ids), expected)
    assert next(captures) == failures + 1
    assert sum("can't be captured" in str(warning.message) for warning in recwarn) == failures - 1


def _other_weight(model):
    return torch.nn.Parameter(torch.randn_like(model.lm_head.weight), requires_grad=False)


CHANGES = {
    "in place": lambda model: model.model.layers[0].mlp.up_proj.weight.mul_(-1),
    "new data": lambda model: setattr(model.lm_head.weight, "data", _other_weight(model).data),
    "new parameter": lambda model: setattr(model.lm_head, "weight", _other_weight(model)),
    "epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 30.0),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "cast": lambda model: model.half(),
    "quantized": lambda model: vllm_rocm.accelerate(model, int4=True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_weights_are_noticed(one_backend, change):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    before = logits_of(model, ids)
    change(model)
    after = logits_of(model, ids)
    assert not torch.equal(after, before)
    assert torch.equal(after, logits_of(copy.deepcopy(model), ids))


def test_the_model_copies_and_pickles_and_takes_its_workspace_with_it(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    expected = logits_of(model, ids)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits_of(copied, ids), expected)
    model.to(one_backend.device)
    assert model not in WORKSPACES
    fused(model, ids)
    held = [weakref.ref(one) for one in (WORKSPACES[model], model.lm_head.weight.untyped_storage())]
    del model
    gc.collect()
    assert [one() for one in held] == [None, None]


def test_inference_mode_and_no_grad_take_turns(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    with torch.inference_mode():
        first = logits_of(model, ids, new_tokens=3)
    assert torch.equal(logits_of(model, ids, new_tokens=3), first)


def test_threads_on_one_model(one_backend):
    model, _ = pair(device=one_backend.device)
    prompts = [prompt(one_backend.device, 1 + index % 2) for index in range(6)]

    def work(ids):
        with vllm_rocm.simulate(one_backend.arch.id) if one_backend.device == "cpu" else nullcontext():
            fused(model, ids, 3, do_sample=True)
            return logits_of(model, ids)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, prompts))
    assert all(torch.equal(got, logits_of(model, ids)) for got, ids in zip(results, prompts, strict=True))


def test_a_call_from_within_a_call(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    expected = logits_of(model, ids)

    def nest(_, scores):
        model.generate(prompt(one_backend.device), max_new_tokens=2)
        return scores

    output = model.generate(
        ids, max_new_tokens=5, logits_processor=[nest], return_dict_in_generate=True, output_logits=True
    )
    assert torch.equal(torch.stack(output.logits), expected)


@pytest.mark.parametrize(
    ("owner", "name", "survived", "error"),
    [
        (paged.KVBuffer, "write", 3, torch.OutOfMemoryError),
        (paged.KVBuffer, "reserve", 10, torch.OutOfMemoryError),
        (schedule, "forward", 1, torch.OutOfMemoryError),
        (schedule.StepSchedule, "queue", 4, KeyboardInterrupt),
        (paged.KVBuffer, "read", 2, torch.OutOfMemoryError),
    ],
    ids=["moving the cache", "growing", "in a step", "interrupt", "returning the cache"],
)
@pytest.mark.filterwarnings("ignore:vllm_rocm")
def test_a_failure_leaves_the_users_cache_and_the_next_call_right(
    one_backend, small_growth, owner, name, survived, error
):
    model, stock = pair("Gemma3Text", one_backend.device, **MIXED)
    ids = prompt(one_backend.device)
    expected = fused(copy.deepcopy(model), ids, 9)
    original = getattr(owner, name)
    calls = iter(range(100))

    def failing(*args, **kwargs):
        # A step that can't be captured is tried again.
        if next(calls) in range(survived, survived + (3 if name == "forward" else 1)):
            raise error
        return original(*args, **kwargs)

    own = transformers.DynamicCache(config=model.config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, failing)
        with pytest.raises(error):
            model.generate(ids, max_new_tokens=9, past_key_values=own)
    assert torch.equal(logits_of(model, ids, new_tokens=9), torch.stack(expected.logits))
    tokens = own.get_seq_length() + 1
    expected.sequences, expected.logits = expected.sequences[:, :tokens], expected.logits[: tokens - 7]
    assert_same_cache(own, forced(stock, expected).cache)
