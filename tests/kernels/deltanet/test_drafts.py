"""`delta_rule_drafts` against `delta_rule_step` on only the tokens that were kept."""

import itertools

import pytest
import torch

import vllm_rocm
from tests.kernels.deltanet.test_step import Layer, assert_near
from tests.support import HALVES, PRIVATE, assert_exact, each_half, launching, needs_simulator, refused
from vllm_rocm._ops.core import verify
from vllm_rocm._ops.deltanet.drafts import DELTA_DRAFTS
from vllm_rocm._runtime import library

F16, BF16 = HALVES
INT_MAX = 2**31 - 1
pytestmark = pytest.mark.differs_by_wave


def assert_same(out, conv_state, state, expected):
    """A compiler may fuse other products and sums in each kernel, so the bounds are those of `Layer.assert_step`."""
    assert_near(out, expected[0], torch.finfo(out.dtype).eps / 2)
    assert_exact(conv_state, expected[1])
    assert_near(state.flatten(2), expected[2].flatten(2), max(torch.finfo(state.dtype).eps, 2e-6))


class Drafts(Layer):
    """With 13 slots, whose states lie as vLLM's do."""

    def __init__(self, backend, tokens, dtype=BF16, sizes=(16, 8), taps=4, columns=4, group=2, **options):
        super().__init__(backend, tokens, dtype, sizes, taps, group=group, **options)
        self.backend, self.history = backend, taps - 1
        conv_state, state = self.states
        self.states = [
            backend.randn(13, taps - 2 + columns, conv_state.shape[1], dtype=dtype).mT,
            backend.randn(13, *state.mT.shape[1:], dtype=torch.float32).mT,
        ]
        self.out = backend.full((tokens, 2 * group, sizes[1]), float("nan"), dtype)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.backend.device)

    def check(self, starts, slots, accepted):
        sequences = map(self.integers, (starts, slots, accepted))
        with launching("delta_rule_drafts") as launches:
            self.recurrence.check_drafts(self.out, self.projected, self.states, *sequences, self.norm, self.counters)
        assert len(launches) == 1 and not self.counters.any()

    def plain(self, states, first, end):
        """A step of one sequence, whose states are in slot 0."""
        projected = [each[first:end] for each in self.projected]
        with launching("delta_rule_step"):
            return self.recurrence(
                projected, states, *map(self.integers, ([0, end - first], [0])), self.norm, self.counters
            )[0]

    def assert_check(self, starts, slots, accepted, live=None):
        """`live` has the first column of each sequence that is not skipped, by its row."""
        live = {row: count - 1 for row, count in enumerate(accepted)} if live is None else live
        conv_state, state = self.states
        expected = [torch.zeros_like(self.out), conv_state.clone(), state.clone()]
        for row, start in live.items():
            first, end = (min(max(token, 0), len(self.out)) for token in starts[row : row + 2])
            home = slots[row][0]
            for column in range(end - first):
                window = conv_state[home, None, :, start : start + self.history]
                states = [window.clone(), state[slots[row][start], None].clone()]
                expected[0][first + column] = self.plain(states, first, first + column + 1)[-1]
                if column < len(slots[row]):
                    expected[1][home, :, column : column + self.history] = states[0][0]
                    if 0 < slots[row][column] < len(state):
                        expected[2][slots[row][column]] = states[1][0]
        self.check(starts, slots, accepted)
        assert_same(self.out, *self.states, expected)

    def guard(self, guard):
        self.projected = [guard(each, pad=8) for each in self.projected]
        self.states = [guard(each.mT).mT for each in self.states]
        self.out, self.counters = guard(self.out, pad=2), guard(self.counters[:16])


@each_half
@pytest.mark.parametrize("projections", [4, 2], ids=["Qwen3.5", "Qwen3-Next"])
def test_a_padded_batch_of_the_models_heads(backend, guard, dtype, projections):
    layer = Drafts(backend, 10, dtype, (128, 128), projections=projections)
    layer.guard(guard)
    slots = [[7, 2, 9, 4], [12, 1, 3, 8], [5, 6, 10, 11], [0] * 4, [0] * 4]
    layer.assert_check([1, 5, 6, 8, 8, 8], slots, [2, 4, 1, 1, 1], {0: 1, 1: 3, 2: 0})


def test_a_sigmoid_gate(backend):
    layer = Drafts(backend, 3)
    layer.recurrence = layer.recurrence._replace(has_sigmoid_gate=True)
    layer.assert_check([0, 3], [[7, 2, 9, 4]], [2])


def test_every_count_of_accepted_drafts_continues_as_plain_decoding(backend, guard):
    """Each pair of counts follows one another. The sequence's tokens that were kept are its only history."""
    counts = [count for pair in itertools.product(range(1, 5), repeat=2) for count in pair]
    layer = Drafts(backend, 4)
    layer.guard(guard)
    slots = [[3, 9, 1, 5]]
    plain = [layer.states[0][3, None, :, :3].clone(), layer.states[1][3, None].clone()]
    for before, count in itertools.pairwise([1, *counts]):
        layer.projected = [torch.randn_like(each) for each in layer.projected]
        layer.check([0, 4], slots, [before])
        kept = layer.states[0][3, None, :, count - 1 : count + 2], layer.states[1][slots[0][count - 1], None]
        assert_same(layer.out[:count], *kept, [layer.plain(plain, 0, count), *plain])


@pytest.mark.parametrize(("taps", "columns"), [(2, 1), (2, 3), (3, 2), (4, 9)])
@pytest.mark.parametrize(("sizes", "group", "normed"), [((8, 8), 1, True), ((72, 40), 3, False)], ids=str)
def test_other_sizes_and_strides_and_a_16_bit_state(backend, guard, taps, columns, sizes, group, normed):
    layer = Drafts(backend, columns, F16, sizes, taps, columns, group)
    layer.states = [guard(layer.states[0].contiguous()), guard(layer.states[1].bfloat16().contiguous())]
    layer.norm = layer.norm if normed else None
    layer.assert_check([0, columns], [list(range(12, 12 - columns, -1))], [columns])


@pytest.mark.parametrize(
    ("starts", "slots", "accepted", "live"),
    [
        ([0, 3, 6], [[1, 2, 3], [10, 11, 12]], [0, 4], {0: 0, 1: 2}),
        ([0, 3, 6], [[1, 2, 3], [10, 11, 12]], [-INT_MAX - 1, INT_MAX], {0: 0, 1: 2}),
        ([0, 3, 6], [[1, 0, 13], [12, -1, INT_MAX]], [1, 1], {0: 0, 1: 0}),
        ([0, 3, 6], [[1, 2, 0], [10, 11, 13]], [3, 3], {}),
        ([0, 3, 6], [[-1, 2, 3], [13, 11, 12]], [2, 2], {}),
        ([0, 1, 6], [[1, 2, 3], [10, 11, 12]], [3, 3], {0: 2, 1: 2}),
        ([-5, 3, INT_MAX], [[1, 2, 3], [10, 11, 12]], [2, 2], {0: 1, 1: 1}),
    ],
    ids=["counts", "wild counts", "later slots", "first state", "convolution's slot", "too many tokens", "starts"],
)
def test_numbers_that_the_host_never_saw_are_clamped(backend, guard, starts, slots, accepted, live):
    layer = Drafts(backend, 6, columns=3)
    layer.guard(guard)
    integers = layer.integers
    layer.integers = lambda values: guard(integers(values))
    layer.assert_check(starts, slots, accepted, live)


@needs_simulator
@pytest.mark.parametrize("reverse", [False, True])
def test_every_value_head_reads_the_old_convolution_state_whichever_counts_last(backend, reverse):
    layer = Drafts(backend, 3, columns=3, group=5)
    with vllm_rocm.simulate(backend.arch.id, reverse_waves=reverse):
        layer.assert_check([0, 3], [[4, 2, 7]], [2])


def test_replays_give_equal_bits_and_leave_the_counters_zero(one_backend):
    layer = Drafts(one_backend, 2, sizes=(8, 8), columns=2)
    before = [state.clone() for state in layer.states]
    results = []
    for _ in range(50 if one_backend.device == "cpu" else 1000):
        for state, old in zip(layer.states, before, strict=True):
            state.copy_(old)
        layer.check([0, 2], [[4, 2]], [2])
        results = results or [each.clone() for each in (layer.out, *layer.states)]
        assert all(map(torch.equal, results, (layer.out, *layer.states)))


def sample(backend):
    arguments = verify.copied_to([*DELTA_DRAFTS.samples(F16)][-1], backend.device)
    return dict(zip(DELTA_DRAFTS.argument_names, arguments, strict=True))


def test_no_sequences_give_zeros_and_no_tokens_no_launch(one_backend):
    layer = Drafts(one_backend, 2)
    nothing = layer.integers([0]), layer.integers([[1] * 4])[:0], layer.integers([])
    for tokens in (0, 2):
        projected = [each[:tokens] for each in layer.projected]
        with library.launches() as launches:
            layer.recurrence.check_drafts(layer.out[:tokens], projected, layer.states, *nothing, None, layer.counters)
        assert len(launches) == bool(tokens)
    assert not layer.out.any()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("slots", lambda slots: torch.cat([slots, slots], 1)[:, :3]),
        ("slots", lambda slots: slots.long().T.contiguous().T),
        ("accepted", lambda accepted: accepted.long()),
        ("out", lambda out: out.mT.contiguous().mT),
    ],
    ids=["part of a block table", "int64 by columns", "int64 counts", "transposed result"],
)
def test_other_layouts(one_backend, name, change):
    results = []
    for arguments in (given := sample(one_backend), given | {name: change(given[name])}):
        arguments = arguments | {output: arguments[output].clone() for output in DELTA_DRAFTS.mutates}
        with launching("delta_rule_drafts"):
            DELTA_DRAFTS(*arguments.values())
        results.append([arguments[output] for output in DELTA_DRAFTS.mutates])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("out", lambda given: given["out"][1:], "out has shape"),
        ("out", lambda given: given["out"].float(), "out has dtype"),
        ("out", lambda given: given["v"].flatten(1, 2), "out "),
        (
            "out",
            lambda given: given["conv_state"].flatten()[: given["out"].numel()].view_as(given["out"]),
            "conv_state ",
        ),
        ("conv_state", lambda given: given["conv_state"][..., :4], "holds 4 inputs; expected at least 5"),
        ("slots", lambda given: given["slots"][:, 0], "slots has"),
        ("slots", lambda given: given["slots"][:, :0], "slots has 0 columns"),
        ("slots", lambda given: given["slots"].long(), "slots has dtype"),
        ("slots", lambda given: given["slots"].T, "slots "),
        ("accepted", lambda given: given["accepted"][1:], "accepted has shape"),
        ("accepted", lambda given: given["counters"][:3], "counters "),
        ("cu_seqlens", lambda given: given["cu_seqlens"][1:], "cu_seqlens has shape"),
        ("counters", lambda given: given["counters"][:5], "5 counters; expected one for each of 6 key heads"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    arguments = sample(one_backend)
    with refused(message):
        PRIVATE.delta_rule_drafts(*(arguments | {name: spoil(arguments)}).values())
