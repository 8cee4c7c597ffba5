"""What only a GPU can show."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import vllm_rocm
from tests.support import OPS, assert_exact, assert_sums, needs_gpu, product, refused, run_python
from vllm_rocm import _ops
from vllm_rocm._ops.core import verify

pytestmark = needs_gpu
F16 = torch.float16


def mixed_calls():
    """Every sample of every op, as a function that returns the bytes of the first output."""

    def call(op, arguments):
        return verify.outputs_of(op, op, arguments)[0].view(torch.uint8)

    samples = ((op, sample) for op in _ops.OPS for sample in op.samples(torch.bfloat16))
    return [partial(call, op, verify.copied_to(sample, "cuda")) for op, sample in samples]


def test_workspace_under_graphs_with_the_first_call_ever_inside_a_capture():
    done = run_python("""
import torch, vllm_rocm
from vllm_rocm._runtime.library import launches
w = torch.ones(16, 7168, device="cuda").half()
xs = [torch.zeros(4, 7168, device="cuda").half() for _ in range(2)]
graphs, ys = [torch.cuda.CUDAGraph() for _ in xs], []
for graph, x in zip(graphs, xs):
    with launches() as launched, torch.cuda.graph(graph):
        ys.append(vllm_rocm.linear(x, w))
    assert launched[-1].kernel == "reduce_split_k", launched
for step in range(1, 7):
    xs[step % 2].fill_(step)
    graphs[step % 2].replay()
    eager = vllm_rocm.linear(-xs[step % 2], w)
    assert (ys[step % 2] == 7168 * step).all() and (eager == -7168 * step).all()
    assert (ys[1 - step % 2] == 7168 * (step - 1)).all() or step == 1
""")
    assert done.returncode == 0, done.stderr


def test_every_op_can_be_captured(one_backend):
    square = one_backend.full((8, 8), 1, F16)
    torch.addmm(square[0], square, square @ square)  # The BLAS can't set itself up in a capture.
    for call in mixed_calls():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = call()
        graph.replay()
        assert_exact(captured, call())


def test_ops_run_on_the_current_stream(one_backend):
    x = one_backend.full((4, 65536), 0, F16)
    w = one_backend.full((16, 65536), 2**-8, F16)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On any other stream, the kernel would read x before it is filled.
        x.fill_(1)
        first = vllm_rocm.linear(x, w)
    with torch.cuda.stream(torch.cuda.Stream()):
        second = vllm_rocm.linear(torch.full_like(x, 2), w)
    torch.cuda.synchronize()
    assert (first == 256).all() and (second == 512).all()


def test_mixed_devices(one_backend):
    x = one_backend.ints(1, 32, dtype=F16)
    with refused("w is on device cpu; expected that of x, cuda:0"):
        OPS.skinny_gemm(x, x.cpu(), None)
    with refused("bias is on device cpu"):
        OPS.skinny_gemm(x, x, x[0, :1].cpu())
    with refused("takes GPU tensors"):
        OPS.skinny_gemm(x.cpu(), x.cpu(), None)


@pytest.mark.parametrize("n", [1, 32])
def test_memory_is_the_output_alone(one_backend, n):
    x = one_backend.ints(n, 4096, dtype=F16)
    w = one_backend.ints(4096, 4160, dtype=F16)[:, :4096]
    gc.collect()  # Or an earlier test's tensors could be freed during the call.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = vllm_rocm.linear(x, w)
    assert torch.cuda.max_memory_allocated() - before == y.nbytes
    assert_sums(y, product(x, w))


def test_more_workgroups_than_one_grid_dimension_holds(one_backend):
    x = one_backend.ints(1, 8, dtype=F16)
    w = one_backend.ints(2**22 + 5, 8, dtype=F16)
    assert_sums(OPS.LLMM1(w, x, 2), product(x, w))


def test_10000_mixed_calls_from_four_threads_on_four_streams(one_backend):
    with vllm_rocm.trace() as routes:
        for call in (calls := mixed_calls()):
            call()
    # The BLAS keeps a workspace for each pair of thread and stream, which would look like a leak.
    calls = [call for call, route in zip(calls, routes, strict=True) if not route.op.endswith("_dequantize")]
    expected = [call() for call in calls]
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def work(thread, count):
        with torch.cuda.stream(streams[thread]):
            differing = torch.zeros((), dtype=torch.int64, device="cuda")
            for i in range(count):
                which = (i + thread) % len(calls)
                differing += (calls[which]() != expected[which]).sum()
            return differing.item()

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4), [2 * len(calls)] * 4)) == 0
        warm = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        assert sum(pool.map(work, range(4), [2500] * 4)) == 0
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == warm
