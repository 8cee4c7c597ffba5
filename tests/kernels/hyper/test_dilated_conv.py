"""The n-gram layer's convolution against torch's, and its state."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.support import HALVES, PRIVATE, assert_exact, each_half, launching, refused, rows_far_apart
from vllm_rocm._ops.deltanet.sequences import packed
from vllm_rocm._ops.hyper.dilated_conv import ADVANCE_CONV, DILATED_CONV

F16, BF16 = HALVES
pytestmark = pytest.mark.differs_by_wave


class Conv:
    """Each sum is zero or at least 32 away from it, where SiLU is ReLU. So every result is exact."""

    def __init__(self, backend, tokens, dtype=F16, channels=130, taps=4, dilation=3):
        self.inputs, self.gated, self.x = (backend.ints(tokens, channels, dtype=dtype) for _ in range(3))
        self.weight = 32 * backend.ints(channels, taps, dtype=dtype, bound=2)
        self.state = backend.ints(5, channels, (taps - 1) * dilation, dtype=dtype)
        self.dilation, self.device = dilation, backend.device

    def arguments(self, starts, slots, is_trial=False):
        sequences = (torch.tensor(each, dtype=torch.int32, device=self.device) for each in (starts, slots))
        return self.inputs, self.gated, self.x, self.weight, self.dilation, self.state, *sequences, is_trial

    def expected(self, starts, slots):
        out, state = (self.gated + (0 if self.x is None else self.x)).double().cpu(), self.state.clone()
        for (first, end), slot in zip(itertools.pairwise(starts), slots, strict=True):
            if first < end and 0 <= slot < len(state):
                history = torch.cat([state[slot], self.inputs[first:end].T], 1)
                operands = (each.double().cpu() for each in (history, self.weight[:, None]))
                out[first:end] += F.conv1d(*operands, dilation=self.dilation, groups=len(history)).relu().T
                state[slot] = history[:, end - first :]
        return out.to(self.device), state

    def check(self, starts, slots):
        out, state = self.expected(starts, slots)
        before = self.state.clone()
        for is_trial, expected_state in ((True, before), (False, state)):
            with launching("dilated_conv") as launches:
                got = DILATED_CONV(*self.arguments(starts, slots, is_trial))
            assert len(launches) == 1
            # SiLU of -32 is not quite zero in bf16.
            torch.testing.assert_close(got, out.to(got.dtype), rtol=0, atol=1e-12)
            assert_exact(self.state, expected_state)
        self.state.copy_(before)
        with launching("dilated_conv"):
            ADVANCE_CONV(self.inputs, *self.arguments(starts, slots)[5:8])
        assert_exact(self.state, state)


@each_half
@pytest.mark.parametrize("layout", ["transformers", "vLLM"])
def test_long_short_empty_and_skipped_sequences_and_spare_rows(backend, guard, guarded_results, dtype, layout):
    conv = Conv(backend, 75, dtype)
    conv.inputs, conv.gated, conv.x, conv.weight = (
        guard(each, pad=3, offset=1) for each in (conv.inputs, conv.gated, conv.x, conv.weight)
    )
    conv.state = guard(conv.state) if layout == "transformers" else guard(conv.state.mT, pad=2).mT
    conv.check([2, 3, 26, 26, 43, 52, 62, 64], [3, 0, 2, -1, 4, 1, 5])


@pytest.mark.parametrize(("taps", "dilation"), [(1, 3), (2, 1), (3, 2), (6, 5)])
def test_other_taps_and_dilations(backend, guard, taps, dilation):
    conv = Conv(backend, 44, channels=7, taps=taps, dilation=dilation)
    conv.x, conv.state = None, guard(conv.state)
    conv.check([0, 1, 41, 44], [1, 0, 4])


def test_a_rejected_draft_leaves_no_mark(one_backend):
    """To the kernel, a sequence's rejected tokens are one more sequence, which has no slot."""
    for accepted in range(5):
        conv = Conv(one_backend, 8, channels=8)
        DILATED_CONV(*conv.arguments([0, 4, 8], [0, 1], is_trial=True))
        starts, slots = [0, accepted, 4, 4 + accepted, 8], [0, -1, 1, -1]
        _, state = conv.expected(starts, slots)
        with launching("dilated_conv"):
            ADVANCE_CONV(conv.inputs, *conv.arguments(starts, slots)[5:8])
        assert_exact(conv.state, state)


@pytest.mark.parametrize("starts", [[-5, 2**31 - 1, 3], [9, 4, -(2**31)], [0, 500, 600]], ids=str)
def test_wild_starts_touch_nothing_outside(backend, guard, guarded_results, starts):
    conv = Conv(backend, 12, channels=8)
    conv.inputs, conv.state = guard(conv.inputs), guard(conv.state)
    with launching("dilated_conv"):
        DILATED_CONV(*conv.arguments(starts, [1, 2**31 - 1]))
    assert conv.state.isfinite().all()


def test_rows_over_4_gib_apart(one_backend):
    for name in ("inputs", "gated", "x"):
        conv = Conv(one_backend, 2, channels=8)
        setattr(conv, name, rows_far_apart(getattr(conv, name)))
        conv.check([0, 2], [1])


def test_no_tokens_and_no_sequences(one_backend):
    conv = Conv(one_backend, 3, channels=8)
    before = conv.state.clone()
    with launching("dilated_conv"):
        assert_exact(DILATED_CONV(*conv.arguments([0], [])), conv.x + conv.gated)
    ADVANCE_CONV(conv.inputs, conv.state, *packed([], [], conv.device))
    conv.inputs = conv.gated = conv.x = conv.x[:0]
    assert DILATED_CONV(*conv.arguments([0, 0], [1])).shape == (0, 8)
    assert_exact(conv.state, before)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("inputs", lambda inputs: inputs[:, 1:], "state has shape"),
        ("gated", lambda gated: gated[1:], "gated has shape"),
        ("x", lambda x: x.bfloat16(), "x has dtype"),
        ("weight", lambda weight: weight[1:], "weight has shape"),
        ("weight", lambda weight: weight[:, 1:], "holds 9 inputs, for 3 taps"),
        ("dilation", lambda _: 0, "with a dilation of 0"),
        ("state", lambda state: state[:1].expand(2, -1, -1), "state "),
        ("cu_seqlens", lambda starts: starts[1:], "cu_seqlens"),
        ("slots", lambda slots: slots.long(), "slots has dtype"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    given = Conv(one_backend, 3, channels=8).arguments([0, 3], [1])
    arguments = dict(zip(DILATED_CONV.argument_names, given, strict=True))
    with refused(f"^dilated_conv: .*{message}"):
        PRIVATE.dilated_conv(*(arguments | {name: spoil(arguments[name])}).values())
