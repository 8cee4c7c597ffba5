"""The decoder's blocks against transformers' own modules in fp32."""

import copy

import pytest
import torch
import transformers

import vllm_rocm
from tests.kernels.gemm.weights import small
from tests.models import error
from tests.support import HALVES, assert_exact, each_half, launching
from vllm_rocm._decode.blocks.hyper_connection import HyperConnection, StreamNorm, Streams
from vllm_rocm._decode.blocks.ngram import NGram
from vllm_rocm._decode.blocks.projection import Projections
from vllm_rocm._decode.replay.replayer import Replayer
from vllm_rocm._ops.deltanet.sequences import packed
from vllm_rocm._ops.gemm.fused_linear import Linear
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._weights.packed import dense

modeling = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")

F16, BF16 = HALVES
STREAMS, WIDTH = 3, 64


def stock(kind, backend, dtype, *arguments, **changes):
    sizes = {"vocab_size": 96, "hidden_size": WIDTH, "hc_count": STREAMS, "hc_lowrank": 32, "eos_token_id": 2}
    tables = {"ple_embed_dim": 96, "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 1}
    module = kind(transformers.Qwen4ExpTextConfig(**sizes | tables | changes), *arguments)
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter) * (0.3 if parameter.dim() == 1 else parameter.shape[-1] ** -0.5)
    return module.to(backend.device, dtype).requires_grad_(False)


def norm_of(module):
    return StreamNorm(module.weight, module.eps, 1.0, STREAMS)


def linear_of(module, name="dense"):
    """A quantized weight replaces the module's own."""
    if module is None or name == "dense":
        return module and Linear(dense(module.weight), module.bias)
    known = small(name, *module.weight.shape, module.weight.device)
    module.weight.copy_(known.values)
    return Linear(known.module._packed())


def connection_of(module, name="dense"):
    linears = module.input_mix_weight_down, module.input_mix_weight_up, module.block_inject_weight
    block = HyperConnection.of(norm_of(module.hc_norm), *(linear_of(each, name) for each in linears))
    if name != "dense":
        # Those weights are large, and would saturate the gates.
        module.hc_norm.weight.copy_(torch.randint_like(module.hc_norm.weight, -2, 3) / 256 - 1)
    return block


def run_stock(first, last, embeddings, branch):
    mixed, streams, weights = first(embeddings.repeat(1, STREAMS))
    streams = streams + (branch[:, None] * weights[:, :, None]).flatten(1)
    return mixed, streams, last(streams)


def run_blocks(first, last, embeddings, branch):
    mixed, streams = first(Streams.repeating(embeddings, STREAMS))
    final, streams = last(streams.with_branch(branch))
    return mixed, streams.injected(), final


def assert_as_accurate(ours, theirs, exact):
    for got, rounded, wide in zip(ours, theirs, exact, strict=True):
        assert error(got, wide) <= 1.5 * error(rounded, wide)


def assert_connects(backend, modules, blocks, tokens):
    """Returns the kernels' names."""
    inputs = [backend.randn(tokens, WIDTH, dtype=blocks[0].norm.weight.dtype) for _ in range(2)]
    with launching() as launches:
        ours = run_blocks(*blocks, *inputs)
    exact = run_stock(*(copy.deepcopy(each).float() for each in (*modules, *inputs)))
    assert_as_accurate(ours, run_stock(*modules, *inputs), exact)
    return [launch.kernel for launch in launches]


def connections(backend, dtype, **changes):
    return [stock(modeling.Qwen4ExpTextGatedResidual, backend, dtype, injects, **changes) for injects in (True, False)]


@each_half
@pytest.mark.parametrize("name", ["dense", "int4 32", "q8_0"])
@pytest.mark.parametrize("tokens", [2, 32, 33])
def test_a_connection_and_the_last_one(one_backend, dtype, name, tokens):
    modules = connections(one_backend, dtype)
    kernels = assert_connects(one_backend, modules, [connection_of(each, name) for each in modules], tokens)
    if tokens <= 32:
        assert [kernel.split("_")[1] for kernel in kernels] == ["down", "up"] * 2
    else:
        own = [kernel.partition("<")[0] for kernel in kernels if "stream" in kernel]
        assert own == ["stream_norm", "stream_silu", "mix_streams"] * 2


@pytest.mark.parametrize("cause", ["small groups", "a bias", "moved columns"])
def test_what_the_two_launches_cannot_take_runs_on_more_of_ours(one_backend, cause):
    modules = connections(one_backend, F16)
    if cause == "a bias":
        for layer in (modules[0].input_mix_weight_up, modules[0].block_inject_weight):
            layer.bias = torch.nn.Parameter(one_backend.randn(layer.out_features, dtype=F16), False)
    name = {"small groups": "int4 16", "a bias": "dense", "moved columns": "int4 32"}[cause]
    blocks = [connection_of(each, name) for each in modules]
    if cause == "moved columns":
        order = torch.randperm(192, device=one_backend.device)
        down, up, inject = (projection.linears[0] for projection in blocks[0][1:4])
        blocks[0] = HyperConnection.of(blocks[0].norm, Linear(down.weight._replace(order=order.int())), up, inject)
        weight = modules[0].input_mix_weight_down.weight
        weight.copy_(weight[:, order.argsort()])
    with vllm_rocm.trace() as calls:
        kernels = assert_connects(one_backend, modules, blocks, 4)
    assert kernels[0].startswith("stream_norm") and "torch" not in [call.op for call in calls]


def test_five_streams_take_a_product_for_their_logits(one_backend):
    module = connections(one_backend, F16, hc_count=5)[0]
    linears = module.input_mix_weight_down, module.input_mix_weight_up, module.block_inject_weight
    block = HyperConnection.of(norm_of(module.hc_norm)._replace(stream_count=5), *map(linear_of, linears))
    x = one_backend.randn(33, 5 * WIDTH, dtype=F16)
    with launching("mix_streams"):
        mixed, streams = block(Streams(5, x))
    ours = mixed, 2 * torch.sigmoid(streams.logits.float() / 5)
    assert_as_accurate(ours, module(x)[::2], copy.deepcopy(module).float()(x.float())[::2])


def test_a_connection_that_no_kernel_takes_says_why(one_backend):
    with pytest.raises(UnsupportedError, match="rank of 12"):
        connection_of(connections(one_backend, F16, hc_lowrank=12)[0])
    module = connections(one_backend, F16)[0]
    module.block_inject_weight = module.input_mix_weight_down
    with pytest.raises(UnsupportedError, match="sizes are not those of its weights"):
        connection_of(module)


def ngram_of(module):
    projections = Projections.of([linear_of(module.key_proj), linear_of(module.value_proj)], None)
    norms = map(norm_of, (module.norm_key, module.norm_query, module.norm_conv))
    return NGram(projections, *norms, module.conv1d.weight[:, 0], module.conv1d.dilation[0])


@each_half
@pytest.mark.parametrize(("taps", "ngram_size"), [(4, 3), (2, 4)])
def test_the_ngram_layer_in_pieces(one_backend, dtype, taps, ngram_size):
    options = {"ple_conv_kernel_size": taps, "ngram_size": ngram_size}
    module = stock(modeling.Qwen4ExpTextPLELayer, one_backend, dtype, 0, 0, **options)
    x = one_backend.randn(2, 45, STREAMS * WIDTH, dtype=dtype)
    ids = torch.randint(96, (2, 45), device=x.device)
    rows = module.ple_embedding(ids, None)
    block = ngram_of(module)
    state = x.new_zeros(block.state_shape(2))
    pieces = []
    for own_x, own_rows in zip(*(each.split((3, 1, 40, 1), 1) for each in (x, rows)), strict=True):
        sequences = packed([own_x.shape[1]] * 2, [0, 1], x.device)
        with launching("ngram_gate"):
            streams, _ = block(Streams(STREAMS, own_x.flatten(0, 1)), own_rows.flatten(0, 1), state, *sequences)
        pieces.append(streams.injected().view(own_x.shape))

    def run(layer, streams):
        normed = []
        with layer.norm_conv.register_forward_hook(lambda *call: normed.append(call[2])):
            return streams + layer(streams, ids, None), normed[0][:, -state.shape[2] :].mT

    assert_as_accurate((torch.cat(pieces, 1), state), run(module, x), run(copy.deepcopy(module).float(), x.float()))


@pytest.mark.parametrize("name", ["int4 32", "int4 16"], ids=["two launches", "one by one"])
def test_a_step_is_recorded_as_a_list_of_our_launches(one_backend, name):
    first, last = (connection_of(each, name) for each in connections(one_backend, BF16))
    ngram = ngram_of(stock(modeling.Qwen4ExpTextPLELayer, one_backend, BF16, 0, 0))
    embeddings, rows = (one_backend.randn(2, width, dtype=BF16) for width in (WIDTH, 96))
    state = one_backend.randn(*ngram.state_shape(2), dtype=BF16)
    inputs = [embeddings, rows, state, *packed([1, 1], [0, 1], rows.device)]

    def step():
        mixed, streams = first(Streams.repeating(embeddings, STREAMS))
        streams, conv_inputs = ngram(streams.with_branch(mixed), *inputs[1:], is_trial=True)
        return last(streams)[0], conv_inputs

    replayer = Replayer(rows.device, traces_at_once=True)
    replayer.run("step", step, inputs)
    recorded = replayer.recorded("step", inputs)
    embeddings.normal_()
    for replayed, expected in zip(recorded.start().results, step(), strict=True):
        assert_exact(replayed, expected)
