"""`delta_rule_step` against the two launches that it replaces."""

import pytest
import torch

import vllm_rocm
from tests.support import HALVES, PRIVATE, assert_exact, each_half, launching, needs_simulator, refused
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.deltanet.recurrence import Recurrence
from vllm_rocm._ops.deltanet.sequences import packed
from vllm_rocm._ops.deltanet.step import DELTA_STEP

F16, BF16 = HALVES
pytestmark = pytest.mark.differs_by_wave


class Layer:
    """Two key heads with three value heads each, and four slots."""

    def __init__(self, backend, tokens, dtype=BF16, sizes=(128, 128), taps=4, history=4, projections=4, group=3):
        heads = 2 * group
        values = heads * sizes[1]
        channels = 4 * sizes[0] + values
        widths = (channels, values, heads, heads) if projections == 4 else (channels + values, 2 * heads)
        self.projected = [backend.randn(tokens, width, dtype=dtype) for width in widths]
        rates = backend.randn(heads, dtype=torch.float32) - 2, backend.randn(heads, dtype=dtype)
        self.recurrence = Recurrence(backend.randn(channels, taps, dtype=dtype), *rates, 2, *sizes)
        self.states = [
            backend.randn(4, channels, history, dtype=dtype),
            backend.randn(4, heads, *sizes, dtype=torch.float32),
        ]
        self.norm = backend.randn(sizes[1], dtype=dtype), 1e-6
        self.counters = new_counters(backend.device)

    def assert_step(self, starts, slots):
        """The convolution's state must be exact. Only the order of the norms' sums differs in the rest."""
        expected_states = [state.clone() for state in self.states]
        with launching("recurrent_delta_rule"):
            expected, _ = self.recurrence(self.projected, expected_states, starts, slots, self.norm)
        with launching("delta_rule_step") as launches:
            out, _ = self.recurrence(self.projected, self.states, starts, slots, self.norm, self.counters)
        assert len(launches) == 1 and not self.counters.any()
        assert_exact(self.states[0], expected_states[0])
        state_tolerance = max(torch.finfo(self.states[1].dtype).eps, 2e-6)
        assert_near(self.states[1].flatten(2), expected_states[1].flatten(2), state_tolerance)
        assert_near(out, expected, torch.finfo(out.dtype).eps / 2)


def assert_near(got, expected, tolerance):
    assert ((got.double() - expected).norm(dim=-1) <= tolerance * expected.double().norm(dim=-1)).all()


@each_half
@pytest.mark.parametrize("layout", ["transformers", "vLLM"])
@pytest.mark.parametrize("projections", [4, 2], ids=["Qwen3.5", "Qwen3-Next"])
def test_short_empty_and_skipped_sequences(backend, guard, guarded_results, dtype, layout, projections):
    layer = Layer(backend, 16, dtype, history=4 if layout == "transformers" else 3, projections=projections)
    layer.projected = [guard(each, pad=8) for each in layer.projected]
    layer.states = [guard(each, pad=4) if layout == "transformers" else guard(each.mT).mT for each in layer.states]
    layer.counters = guard(layer.counters[:12])
    starts, slots = packed([1, 8, 0, 2, 1, 1], [3, 0, 1, 2, -1, 4], backend.device)
    layer.assert_step(starts + 1, slots)


@pytest.mark.parametrize(("taps", "history"), [(1, 1), (2, 1), (2, 4), (3, 2)])
@pytest.mark.parametrize(("sizes", "group"), [((8, 8), 1), ((72, 40), 2)], ids=str)
@pytest.mark.parametrize("normed", [True, False], ids=["normed", "plain"])
def test_other_sizes_and_a_16_bit_state(backend, guard, taps, history, sizes, group, normed):
    layer = Layer(backend, 4, F16, sizes, taps, history, group=group)
    layer.states = [guard(layer.states[0]), guard(layer.states[1].bfloat16())]
    layer.norm = layer.norm if normed else None
    layer.assert_step(*packed([1, 3], [2, 0], backend.device))


@needs_simulator
@pytest.mark.parametrize("reverse", [False, True])
def test_every_value_head_reads_the_old_convolution_state_whichever_finishes_last(backend, reverse):
    layer = Layer(backend, 1, sizes=(16, 8), group=5)
    with vllm_rocm.simulate(backend.arch.id, reverse_waves=reverse):
        for _ in range(5):
            layer.projected = [torch.randn_like(each) for each in layer.projected]
            layer.assert_step(*packed([1], [1]))


def test_a_trial_gives_the_same_results_and_leaves_the_states(backend):
    layer = Layer(backend, 9)
    before = [state.clone() for state in layer.states]
    rest = layer.states, *packed([8, 1], [3, 0], backend.device), layer.norm, layer.counters
    inputs = layer.recurrence.step_inputs(layer.projected)
    with launching("delta_rule_step"):
        out = DELTA_STEP(*layer.recurrence.step_arguments(inputs, *rest, is_trial=True))
    assert all(map(torch.equal, layer.states, before)) and not layer.counters.any()
    assert_exact(out, layer.recurrence(layer.projected, *rest)[0])
    assert not any(map(torch.equal, layer.states, before))


@each_half
def test_a_sigmoid_gate_is_silus_over_z(backend, dtype):
    """Each z is a power of two, so the two gates' results differ by exactly that factor."""
    layer = Layer(backend, 3, dtype, sizes=(16, 8))
    z = layer.projected[1].copy_(backend.ints(*layer.projected[1].shape, dtype=dtype, bound=1).exp2())
    rest = *packed([2, 1], [3, 0], backend.device), layer.norm
    for kernel, counters in (("delta_rule_step", layer.counters), ("recurrent_delta_rule", None)):
        results = []
        for recurrence in (layer.recurrence, layer.recurrence._replace(has_sigmoid_gate=True)):
            with launching(kernel):
                results.append(recurrence(layer.projected, [each.clone() for each in layer.states], *rest, counters)[0])
        silu, sigmoid = (each.flatten(1).float() for each in results)
        torch.testing.assert_close(sigmoid * z, silu, rtol=0, atol=2**-23)


def test_what_the_kernel_cannot_take_makes_two_launches(one_backend):
    for sizes, history, counters in (((16, 136), 4, 4), ((16, 8), 0, 4), ((16, 8), 4, 3)):
        layer = Layer(one_backend, 2, sizes=sizes, taps=min(history + 1, 4), history=history)
        sequences = packed([1, 1], [0, 1], one_backend.device)
        with launching() as launches:
            layer.recurrence(layer.projected, layer.states, *sequences, None, layer.counters[:counters])
        assert [launch.kernel for launch in launches] == ["causal_conv", "recurrent_delta_rule"]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("k", lambda k: k[:2], "k has shape"),
        ("v", lambda v: v[:, :1], "v has shape"),
        ("a", lambda a: a.float(), "a has dtype"),
        ("conv_weight", lambda weight: weight[2:], "conv_weight has shape"),
        ("conv_state", lambda state: state[1:], "conv_state has shape"),
        ("conv_state", lambda state: state[:1].expand(3, -1, -1), "conv_state "),
        ("state", lambda state: state[:, 1:], "state has shape"),
        ("counters", lambda counters: counters[:5], "5 counters; expected one for each of 6 key heads"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    sample = (each.to(one_backend.device) if torch.is_tensor(each) else each for each in next(DELTA_STEP.samples(F16)))
    arguments = dict(zip(DELTA_STEP.argument_names, sample, strict=True))
    with refused(message):
        PRIVATE.delta_rule_step(*(arguments | {name: spoil(arguments[name])}).values())
