"""Faults in the layer between a Python function and its kernels."""

import contextlib
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vllm_rocm
from tests.int4_formats import FORMATS, Quantized
from tests.paged import Batch, assert_attends
from tests.support import OPS, assert_exact, each_op, launching, refused, run_python
from vllm_rocm._ops.core import aliasing, verify

F16 = torch.float16
BF16 = torch.bfloat16


def inside(output, tensor):
    """A copy of `tensor` at the start of the output's memory, or None if it does not fit there."""
    if tensor.nbytes > output.nbytes:
        return None
    in_memory_order = output.permute(output.dim_order())
    return (
        in_memory_order.view(-1).view(torch.uint8)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    )


def each_aliasing(arguments, output_positions, spared=()):
    """The arguments, with each input in turn moved into each output."""
    for output, position in itertools.product(output_positions, range(len(arguments))):
        if isinstance(arguments[position], torch.Tensor) and position not in output_positions and output not in spared:
            aliased = list(verify.copied_to(arguments, arguments[0].device))
            aliased[position] = inside(aliased[output], aliased[position])
            if aliased[position] is not None:
                yield aliased


@each_op
@pytest.mark.parametrize("path", ["kernel", "torch"])
def test_an_input_that_views_an_output_is_read_first(request, op, path):
    device = request.getfixturevalue("one_backend").device if path == "kernel" else "cpu"
    # Counters must be zero, so nothing else can lie in them.
    counters = [position for position, name in enumerate(op.argument_names) if name == "counters"]
    for sample in op.samples(op.dtypes[0]):
        for aliased in each_aliasing(verify.copied_to(sample, device), op.output_positions, counters):
            separate = verify.copied_to(aliased, device)
            op(*separate)
            op(*aliased)
            for position in op.output_positions:
                assert_exact(aliased[position].float(), separate[position].float())


def test_a_cache_write_from_the_caches_own_first_block(one_backend):
    k_cache, v_cache = one_backend.full((2, 2, 4, 1, 8), 0, F16)
    k_cache[0] = torch.arange(4)[:, None, None]
    with launching("write_cache"):
        vllm_rocm.write_kv_cache(k_cache[0], k_cache[0], k_cache, v_cache, torch.arange(1, 5).to(k_cache.device))
    for cache in (k_cache, v_cache):
        assert cache.flatten(0, 1)[:5, 0, 0].tolist() == [0, 0, 1, 2, 3]


def test_raw_ops_refuse_every_input_that_views_an_output(one_backend):
    b = one_backend
    one = b.full((1,), 1, torch.float32)
    x8 = b.ints(4, 16, dtype=torch.float8_e4m3fn)
    w, scales, zeros = Quantized.random(16, 128, 64, F16, b.device).raw()
    batch = Batch(b, [(70, 9)], (4, 2), 64, F16, kv_dtype=torch.float8_e4m3fn)
    q, k_cache, v_cache, *rest = batch.tensors(filler=0.0)
    sinks = b.randn(4, dtype=torch.float32)
    k = batch.k[0].half()
    calls = [
        (OPS.wvSplitKQ, (x8.repeat(8, 1), x8, b.ints(32, dtype=F16), b.ints(4, 32, dtype=F16), one, one, 1), [3], 4),
        (OPS.int4_dequantize, (b.ints(16, 128, dtype=F16), w, scales, zeros, 64), [0], 3),
        (OPS.paged_flash_attention, (q, q, k_cache, v_cache, *rest, 0.1, True, 0, 0.0, sinks, one, one), [0], 9),
        (OPS.write_kv_cache, (k, k, k_cache, v_cache, torch.arange(9, device=b.device), one, one), [2, 3], 10),
        (OPS.fused_add_rms_norm, (k, k, k[0, 0], 1e-6), [0, 1], 2),
    ]
    for op, arguments, outputs, count in calls:
        cases = list(each_aliasing(arguments, outputs))
        assert len(cases) == count
        for aliased in cases:
            with refused("overlaps"):
                op(*aliased)


@settings(max_examples=400)
@given(
    layouts=st.lists(
        st.tuples(
            st.sampled_from([torch.uint8, torch.int16]),
            st.integers(0, 40),
            st.lists(st.tuples(st.integers(0, 5), st.integers(0, 30)), max_size=3),
        ),
        min_size=2,
        max_size=2,
    )
)
def test_the_overlap_test_is_exact(layouts):
    memory = torch.zeros(1024, dtype=torch.uint8)
    views = []
    byte_lists = []
    for dtype, offset, dims in layouts:
        sizes = [size for size, _ in dims]
        strides = [stride for _, stride in dims]
        views.append(memory.view(dtype).as_strided(sizes, strides, offset))
        elements = torch.arange(512).as_strided(sizes, strides, offset).flatten().tolist()
        byte_lists.append([dtype.itemsize * element + byte for element in elements for byte in range(dtype.itemsize)])
    assert aliasing.overlap(*views) == bool(set(byte_lists[0]) & set(byte_lists[1]))
    repeats = len(set(byte_lists[0])) < len(byte_lists[0])
    with pytest.raises(RuntimeError, match="overlap each other") if repeats else contextlib.nullcontext():
        aliasing.require_writable("op", {"out": views[0]})


CHECK_IN_A_LARGE_BUFFER = """
import contextlib, resource, sys, torch, vllm_rocm

def calls(buffer):
    vllm_rocm.fused_add_rms_norm(buffer[:64], buffer[64:128])
    # Rows of one element each, which interleave with a period that no stride shows.
    caches = (buffer[start:].as_strided((len(buffer) // 8, 1, 1, 1), (6, 1, 1, 1)) for start in (0, 2))
    k = buffer.as_strided((3, 1, 1), (7, 1, 1), 1)
    vllm_rocm.write_kv_cache(k, k, *caches, torch.arange(3, device=buffer.device))

device, arch = sys.argv[1:]
with vllm_rocm.simulate(arch) if arch.startswith("gfx") and device == "cpu" else contextlib.nullcontext():
    calls(torch.zeros(256, dtype=torch.float16, device=device))
    buffer = torch.empty(2**28, dtype=torch.float16, device=device)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    calls(buffer)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.parametrize("path", ["kernel", "torch"])
def test_a_check_does_not_cost_the_size_of_the_buffer(one_backend, path):
    where = (one_backend.device, one_backend.arch.id) if path == "kernel" else ("cpu", "none")
    done = run_python(CHECK_IN_A_LARGE_BUFFER, *where)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 32 * 1024, "kibibytes were allocated"


def changed(position, change):
    return lambda tensors, options: tensors.__setitem__(position, change(tensors[position]))


def with_option(name, make):
    return lambda tensors, options: options.update({name: make(tensors[0])})


@pytest.mark.parametrize(
    ("batch_options", "change", "op"),
    [
        ({"dtype": torch.float32}, None, "torch"),
        ({"head": 100}, None, "torch"),
        ({"kv_dtype": BF16}, None, "torch"),
        ({"kv_dtype": torch.float8_e5m2}, None, "torch"),
        ({}, changed(2, lambda v: v.float()), "torch"),
        ({}, changed(1, lambda k: k.repeat_interleave(2, -1)[..., ::2]), "torch"),
        ({}, with_option("out", lambda q: q.float()), "torch"),
        ({"kv_dtype": torch.float8_e4m3fn}, with_option("k_scale", lambda q: q.new_ones(2, 1)), "torch"),
        ({"kv_dtype": torch.float8_e4m3fn}, with_option("k_scale", lambda q: q.new_ones(())), "paged_flash_attention"),
        (
            {},
            with_option("sinks", lambda q: q.new_full((4,), -torch.inf, dtype=torch.float64)),
            "paged_flash_attention",
        ),
        ({}, changed(3, lambda table: table.long()), "paged_flash_attention"),
        ({}, changed(4, lambda starts: starts.short()), "paged_flash_attention"),
        ({}, changed(5, lambda lengths: lengths.long()), "paged_flash_attention"),
    ],
)
def test_a_card_serves_the_attention_that_torch_serves(one_backend, batch_options, change, op):
    batch = Batch(one_backend, [(5, 40), (1, 9)], (4, 2), **{"head": 64, "dtype": F16, **batch_options})
    tensors = batch.tensors()
    options = {}
    if change:
        change(tensors, options)
    with vllm_rocm.trace() as calls:
        assert_attends(vllm_rocm.paged_attention(*tensors, **options), batch.exact())
    assert [call.op for call in calls] == [op]


@pytest.mark.parametrize(
    ("k_dtype", "v_dtype", "cache_dtype", "slot_dtype", "step", "op"),
    [
        (torch.float32, torch.float32, torch.float32, torch.int64, 1, "torch"),
        (F16, F16, BF16, torch.int64, 1, "torch"),
        (F16, BF16, F16, torch.int64, 1, "torch"),
        (F16, F16, torch.float8_e5m2, torch.int64, 1, "torch"),
        (F16, F16, F16, torch.int64, 2, "torch"),
        (F16, F16, F16, torch.int16, 1, "write_kv_cache"),
    ],
)
def test_a_card_serves_the_cache_write_that_torch_serves(
    one_backend, k_dtype, v_dtype, cache_dtype, slot_dtype, step, op
):
    k, v = (one_backend.ints(3, 2, 8, dtype=dtype) for dtype in (k_dtype, v_dtype))
    caches = [one_backend.full((1, 4, 2, 8 * step), 0, F16).to(cache_dtype)[..., ::step] for _ in "kv"]
    with vllm_rocm.trace() as calls:
        vllm_rocm.write_kv_cache(k, v, *caches, torch.tensor([1, 2, 3], dtype=slot_dtype, device=k.device))
    assert [call.op for call in calls] == [op]
    for values, cache in zip((k, v), caches, strict=True):
        assert_exact(cache[0, 1:].float(), values)


def test_a_card_serves_the_norm_that_torch_serves(one_backend):
    with vllm_rocm.trace() as calls:
        assert not vllm_rocm.rms_norm(one_backend.randn(2, 8, dtype=F16), eps=1e39).any()
    assert "epsilon" in calls[0].reason


@pytest.mark.parametrize("options", [{}, {"window": 5}, {"causal": False}], ids=str)
@pytest.mark.parametrize(
    ("starts", "lengths", "blocks"),
    [
        ([0, 3, 4], [500, 20], None),
        ([0, 3, 4], [-7, 2**31 - 1], None),
        ([-5, 3, 90], [30, 20], None),
        ([0, 3, 4], [30, 20], 1),
        ([0, 3, 4], [30, 20], 0),
    ],
)
def test_the_fallback_and_the_kernel_agree_on_counts_beyond_the_tensors(one_backend, options, starts, lengths, blocks):
    q, k, v, table, *_ = Batch(one_backend, [(3, 32), (1, 32)], (4, 2), 64, F16).tensors(filler=0.0)
    counts = (torch.tensor(values, dtype=torch.int32, device=q.device) for values in (starts, lengths))
    indices = table[:, :2], *counts, 3, 32
    with launching():
        kernel = vllm_rocm.paged_attention(q, k[:blocks], v[:blocks], *indices, **options)
    with vllm_rocm.trace() as calls:
        fallback = vllm_rocm.paged_attention(q.double(), k[:blocks], v[:blocks], *indices, **options)
    assert calls[0].op == "torch"
    assert_attends(kernel, fallback)


def test_the_compiled_path_and_the_eager_one_agree_under_a_gradient(one_backend):
    quantized = Quantized.random(16, 128, 64, BF16, one_backend.device)
    quantized.scales *= 2**15
    weight = FORMATS["awq"](quantized)
    x = (one_backend.ints(2, 128, dtype=F16) * 2**-10).requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(vllm_rocm.int4_linear, fullgraph=True, backend="aot_eager")(x, weight)
    assert compiled.isfinite().all()
    assert compiled.requires_grad
    assert_exact(compiled, vllm_rocm.int4_linear(x, weight))


def test_memory_that_two_storages_share_counts_as_shared(one_backend):
    x = torch.ones(2, 8, dtype=torch.float64)
    with pytest.raises(ValueError, match="overlaps"):
        vllm_rocm.fused_add_rms_norm(x, torch.from_dlpack(x))
    k_cache, v_cache = (one_backend.ints(2, 4, 1, 8, dtype=F16) for _ in "kv")
    k = k_cache[0].clone()
    slots = torch.arange(1, 5, device=k.device)
    with launching():
        vllm_rocm.write_kv_cache(torch.from_dlpack(k_cache[0]), k, k_cache, v_cache, slots)
    assert torch.equal(k_cache.flatten(0, 1)[1:5], k)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("out", lambda q: q.int(), "out has dtype int32"),
        ("k_scale", lambda q: q.new_ones(2), r"k_scale has shape \[2\]"),
        ("v_scale", lambda q: q.new_ones(40, 1, 1), r"v_scale has shape \[40, 1, 1\]"),
    ],
)
def test_the_attention_fallback_names_bad_input(one_backend, name, make, message):
    tensors = Batch(one_backend, [(5, 40)], (4, 2), head=64, dtype=F16, kv_dtype=torch.float8_e4m3fn).tensors()
    with pytest.raises(ValueError, match=message):
        vllm_rocm.paged_attention(*tensors, **{name: make(tensors[0])})


def test_a_scale_of_one_number_may_have_any_rank(one_backend):
    batch = Batch(one_backend, [(5, 40)], (4, 2), head=40, dtype=F16, kv_dtype=torch.float8_e4m3fn)
    tensors = batch.tensors()
    assert_attends(vllm_rocm.paged_attention(*tensors, k_scale=tensors[0].new_ones(1, 1, 1, 1)), batch.exact())
