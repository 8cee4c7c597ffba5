"""Seeded searches over the int4 loaders: any layout converts without loss, and damage gets a clear error."""

import itertools
import re
from functools import partial

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.int4_formats import Quantized
from tests.support import HALVES, Guards
from vllm_rocm import Int4Weight

# How each loader's tensors are made, and the loader.
LOADERS = {
    "gptq": (Quantized.gptq, Int4Weight.from_gptq),
    "gptq_v2": (lambda q: q.gptq(v2=True), lambda *tensors: Int4Weight.from_gptq(*tensors, v2=True)),
    "awq": (Quantized.awq, Int4Weight.from_awq),
    "compressed_tensors": (Quantized.compressed_tensors, Int4Weight.from_compressed_tensors),
}
DAMAGE = {
    "float64": lambda t: t.double(),
    "bytes": lambda t: t.to(torch.uint8),
    "another rank": lambda t: t[None],
    "a scalar": lambda t: t.flatten()[0],
    "empty": lambda t: t[:0],
    "a list": lambda t: t.tolist(),
    "a row short": lambda t: t[:-1],
    "a row more": lambda t: torch.cat([t, t[:1]]),
    "a column short": lambda t: t[..., :-1],
    "transposed": lambda t: t.transpose(0, -1),
    "out of range": lambda t: torch.full_like(t, torch.nan if t.is_floating_point() else -2),
}
NAMES_A_CAUSE = r"qweight|qzeros|scale|g_idx|weight_|packed|zeros|order|format.version|groups over k"


@st.composite
def checkpoints(draw):
    name = draw(st.sampled_from(list(LOADERS)))
    torch.manual_seed(draw(st.integers(0, 1000)))
    m = draw(st.integers(1, 5)) * 8 if name == "awq" else draw(st.integers(1, 40))
    groups = draw(st.integers(1, 5))
    group = draw(st.integers(1, 20)) * 8 if groups == 1 else draw(st.sampled_from([8, 16, 32, 128]))
    dtype = draw(st.sampled_from([*HALVES, torch.float32]))
    quantized = Quantized.random(m, group * groups, group, dtype, zeros=draw(st.booleans()))
    if name != "awq" and draw(st.booleans()):
        quantized.g_idx = (torch.randperm(group * groups) // group).to(draw(st.sampled_from([torch.int32, torch.long])))
    return name, quantized


@settings(max_examples=150)
@given(checkpoint=checkpoints(), pad=st.integers(0, 3), offset=st.integers(0, 3), by_columns=st.booleans())
def test_any_layout_converts_without_loss(checkpoint, pad, offset, by_columns):
    (name, quantized) = checkpoint
    guard = Guards()
    make, load = LOADERS[name]

    def placed(tensor):
        strides = (1, len(tensor) + pad) if by_columns and tensor.dim() == 2 else None
        return guard(tensor, pad=pad, offset=offset, strides=strides)

    originals = make(quantized)
    tensors = [t if t is None else placed(t) for t in originals]
    weight = load(*tensors)
    assert all(t is None or torch.equal(t, original) for t, original in zip(tensors, originals, strict=True))
    guard.check()  # This also overwrites the tensors, which the weight must not share.
    assert torch.equal(weight.dequantize().double(), quantized.dense())
    reloaded = Int4Weight.from_state_dict({key: placed(t) for key, t in weight.state_dict().items()})
    assert torch.equal(reloaded.dequantize().double(), quantized.dense())


def outcome(call, errors):
    """What `call` returns, or None once its error is seen to name a cause."""
    try:
        return call()
    except errors as error:
        message = str(error)
    assert re.search(NAMES_A_CAUSE, message), message
    return None


@settings(max_examples=40)
@given(checkpoint=checkpoints())
def test_a_damaged_checkpoint_is_refused_or_is_another_whole_one(checkpoint):
    name, quantized = checkpoint
    make, load = LOADERS[name]
    whole = make(quantized)
    for position, damage in itertools.product([i for i, t in enumerate(whole) if t is not None], DAMAGE):
        tensors = [DAMAGE[damage](t) if i == position else t for i, t in enumerate(whole)]
        if (weight := outcome(partial(load, *tensors), (TypeError, ValueError))) is not None:
            # Any bits are nibbles, and one group may have any length, so some damage looks like another weight.
            assert damage not in ("float64", "bytes", "another rank", "a scalar", "empty", "a list")
            assert weight.shape.numel() == 8 * tensors[0].numel() and weight.dequantize().isfinite().all()


@settings(max_examples=40)
@given(checkpoint=checkpoints())
def test_a_damaged_state_loads_whole_or_not_at_all(checkpoint):
    name, quantized = checkpoint
    make, load = LOADERS[name]
    whole = load(*make(quantized)).state_dict()
    for key, damage in itertools.product([key for key, t in whole.items() if t.numel()], DAMAGE):
        state = {**whole, key: DAMAGE[damage](whole[key])}
        weight = Int4Weight.from_float(torch.randn(quantized.q.shape), -1)
        before = weight.dequantize()
        if outcome(partial(weight.load_state_dict, state), RuntimeError) is None:
            assert torch.equal(weight.dequantize(), before)
        else:
            assert all(torch.equal(t.flatten(), state[key].flatten()) for key, t in weight.state_dict().items())
            assert weight.dequantize().shape == before.shape and weight.dequantize().isfinite().all()
