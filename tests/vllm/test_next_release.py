"""What a later vLLM might change is planted in this one. The server must carry on, and no change may be ignored."""

import collections
import dataclasses
import functools
import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from vllm.distributed import parallel_state
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.layers import layernorm
from vllm.model_executor.layers import utils as layers
from vllm.model_executor.layers.attention import Attention, MLAAttention, mla_attention
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearMethodBase
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQLinearMethod
from vllm.platforms import PlatformEnum, current_platform
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.mla.triton_mla import TritonMLAImpl
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm_gguf_plugin.quantization import GGUFLinearMethod

import vllm_rocm
from tests.support import launching
from tests.vllm import test_experts, test_other_widths
from tests.vllm.features import (
    HALF,
    LAYERS,
    TorchFp8Kernel,
    TorchMxfp4Kernel,
    TorchNvfp4Kernel,
    list_torch_kernels,
)
from tests.vllm.layers import config_for
from tests.vllm.marks import one_card
from tests.vllm.planting import Release
from vllm_rocm._ops.gemm.fused_linear import SILU, Linear
from vllm_rocm._ops.moe.reference import moe_reference
from vllm_rocm._runtime import library
from vllm_rocm._vllm import report, signatures
from vllm_rocm._vllm.checks.batches import STEPS
from vllm_rocm._vllm.hooks import HookChangedError
from vllm_rocm._vllm.linear import dense
from vllm_rocm._vllm.policy import FEATURES, FLASH_NEXT
from vllm_rocm._weights.quantized import as_packed

each_feature = pytest.mark.parametrize("feature", LAYERS)
KERNELS = {
    "int4": kernels.TritonW4A16LinearKernel,
    "fp8": TorchFp8Kernel,
    "mxfp4": TorchMxfp4Kernel,
    "integers": kernels.TritonW4A16LinearKernel,
    "nvfp4": TorchNvfp4Kernel,
}


@pytest.fixture
def release(start, monkeypatch, recheck):
    list_torch_kernels(monkeypatch)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    return Release(monkeypatch)


def is_ours(feature, lines):
    return f"took over {feature} (1 layer)" in lines[-1]


def by_vllm(run):
    with library.launches() as launches:
        result = run()
    assert not launches
    return result


def by_us(run):
    with launching():
        return run()


def assert_close(got, expected):
    assert (got - expected).float().norm() <= 8 * torch.finfo(HALF).eps * expected.float().norm()


def test_every_feature_has_a_layer():
    assert {*LAYERS, "ops", *FLASH_NEXT} == set(FEATURES)  # Those of Flash-Next are in test_flash_next.py.


# A helper changes behind an unchanged signature.


def _doubled_at(tokens):
    """vLLM has moved a factor from its kernels to their caller, for one number of tokens."""

    def change(forward, layer, x, *args, **kwargs):
        return forward(layer, 2 * x if len(x) == tokens else x, *args, **kwargs)

    return change


def _with_doubled_result_at(tokens):
    def change(forward, layer, x, *args, **kwargs):
        result = forward(layer, x, *args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        first.mul_(2 if len(x) == tokens else 1)
        return result

    return change


CALLERS = {
    **dict.fromkeys(["linear", *KERNELS, "gguf"], (ColumnParallelLinear, "forward", _doubled_at)),
    "norms": (layernorm.RMSNorm, "forward_native", _with_doubled_result_at),
    "experts": (RoutedExperts, "forward_modular", lambda n: lambda f, layer, x, **k: _doubled_at(n)(f, layer, x, **k)),
    "routing": (grouped_topk_router.GroupedTopKRouter, "select_experts", _with_doubled_result_at),
    "attention": (Attention, "forward", _doubled_at),
    "latent": (MLAAttention, "forward", _doubled_at),
    "deltanet": (gdn.QwenGatedDeltaNetAttention, "forward", _doubled_at),
}
BATCHES = {sum(step): f"a batch of {list(step)} tokens" for step in STEPS}
ROUTES = [
    *((feature, n, case) for feature in ("attention", "latent", "deltanet") for n, case in BATCHES.items()),
    *((feature, n, f"{n} tokens") for feature in ("linear", "norms", "routing") for n in (1, 2, 5, 6, 9, 33)),
    *(
        (feature, n, f"{n} tokens")
        for feature, n in (("int4", 4), ("int4", 513), ("fp8", 33), ("mxfp4", 1), ("experts", 65))
    ),
    *((feature, 2, "2 tokens") for feature in ("integers", "nvfp4", "gguf")),
]


@one_card
@pytest.mark.parametrize(("feature", "tokens", "case"), ROUTES)
def test_a_change_at_one_token_count_is_met_at_start(card, start, config, load, release, feature, tokens, case):
    owner, name, change = CALLERS[feature]
    release.wrap(owner, name, change(tokens))
    start(feature)
    warning, *_, taken = load(LAYERS[feature](card, config).layer)
    assert warning.startswith(f"WARNING vllm_rocm leaves {feature} to vLLM") and f"WRONG: for {case}" in warning
    assert "took over nothing" in taken


def _renaming(*names):
    """For a function whose result, or else whose first argument, no longer has these attributes."""

    def change(function, first, *args, **kwargs):
        result = function(first, *args, **kwargs)
        for name in names:
            delattr(first if result is None else result, name)
        return result

    return change


HELPERS = {
    "linear": (layers, "rocm_unquantized_gemm_impl", lambda f, *args: f(*args) if len(args[0]) < 33 else None),
    "norms": (layernorm.RMSNorm, "__init__", _renaming("pass_weight_add")),
    "int4": (kernels.MPLinearKernel, "_transform_param", lambda f, *args: f(*args, "g_idx")),
    "fp8": (ColumnParallelLinear, "__init__", _renaming("weight_scale")),
    "mxfp4": (ColumnParallelLinear, "__init__", _renaming("weight_scale")),
    "integers": (kernels.MPLinearKernel, "_transform_param", lambda f, *args: f(*args, "g_idx")),
    "nvfp4": (ColumnParallelLinear, "__init__", _renaming("weight_scale")),
    "gguf": (ColumnParallelLinear, "weight_loader", lambda f, layer, param, weight: f(layer, param, weight.t()[:, 0])),
    "experts": (RoutedExperts, "__init__", _renaming("_expert_map")),
    "routing": (grouped_topk_router, "get_moe_padding_mask", lambda f, tokens: [False] * tokens),
    "attention": (TritonAttentionMetadataBuilder, "build", _renaming("max_seq_len")),
    "latent": (mla_attention.MLACommonMetadataBuilder, "build", _renaming("max_seq_len")),
    "deltanet": (GDNAttentionMetadataBuilder, "build", _renaming("num_prefills")),
}


@one_card
@each_feature
def test_a_helper_that_would_raise_in_a_forward_pass_is_met_at_start(card, start, config, load, release, feature):
    def only_in_the_check(function, *args, **kwargs):
        """The planted release is not whole, so its own kernels could not run the model's layer either."""
        return change(function, *args, **kwargs) if report.checked.get() else function(*args, **kwargs)

    owner, name, change = HELPERS[feature]
    release.wrap(owner, name, only_in_the_check)
    start(feature)
    built = LAYERS[feature](card, config)
    warning, *_, taken = load(built.layer)
    assert warning.startswith(f"WARNING vllm_rocm leaves {feature} to vLLM") and "says ERROR: " in warning
    assert "took over nothing" in taken
    if feature not in ("experts", "attention", "gguf"):  # vLLM's own choices for these need its library or a GPU.
        assert by_vllm(built.run).isfinite().all()


@one_card
@pytest.mark.parametrize("feature", [feature for feature in LAYERS if feature not in ("linear", "routing")])
def test_an_error_while_a_layer_is_decided_leaves_it_to_vllm(card, start, config, load, release, feature):
    def fail(*_):
        raise AttributeError("a field was renamed")

    start(feature)
    for name in ("new_option", "new_field"):  # Each feature's decision starts with one of these.
        release.patch.setattr(signatures, name, fail)
    warning, *_, taken = load(LAYERS[feature](card, config).layer)
    assert warning.startswith(f"WARNING vllm_rocm skips {feature}, ") and "a field was renamed" in warning
    assert "took over nothing" in taken


# A function gains a parameter.


def _next_gemm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, gain: float = 1.0
) -> torch.Tensor:
    return layers.rocm_unquantized_gemm_impl(x, weight, bias, gain=gain)


direct_register_custom_op("next_gemm", _next_gemm)


def _add_to_linear(release):
    def product(layer, x, weight, bias=None):
        keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        return torch.ops.vllm.next_gemm.default.redispatch(keys, x, weight, bias, release.gain)

    theirs = layers.rocm_unquantized_gemm_impl
    release.patch.setattr(dense, "OP", "next_gemm")
    release.patch.setattr(layers, "rocm_unquantized_gemm", product)
    release.patch.setattr(layers, "rocm_unquantized_gemm_impl", lambda x, w, b, gain=1.0: theirs(x, w, b) * gain)


def _add_to_norms(release):
    def scale(result, gain):
        return (result[0] * gain, result[1]) if isinstance(result, tuple) else result * gain

    release.add_parameter(layernorm.RMSNorm, "forward_native", scale)
    release.pass_to_method(layernorm.RMSNorm, "forward")


def _add_to_kernel(feature, release):
    release.add_parameter(KERNELS[feature], "apply_weights")
    release.pass_to_method(LinearKernel, "apply_weights")


def _add_to_experts(release):
    def in_torch(method, layer, x, topk_weights, topk_ids, **_):
        projections = Linear(as_packed(layer.w13_weight)), Linear(as_packed(layer.w2_weight))
        return moe_reference(x, topk_weights, topk_ids, *projections, SILU, False).half()

    release.add_parameter(UnquantizedFusedMoEMethod, "apply", body=in_torch)
    release.pass_to_method(FusedMoEMethodBase, "apply")


def _add_to_routing(release):
    release.add_parameter(grouped_topk_router, "grouped_topk", lambda result, gain: (result[0] * gain, result[1]))
    # The router binds the function's options with `partial`.
    release.wrap(grouped_topk_router, "partial", lambda f, *args, **kwargs: f(*args, gain=release.gain, **kwargs))


def _add_to_method(kind, name, release, **options):
    release.add_parameter(kind, name, **options)
    release.pass_to_method(kind, name)


def _add_to_gguf(release):
    release.add_parameter(GGUFLinearMethod, "apply")
    release.pass_to_method(LinearMethodBase, "apply")


PARAMETERS = {
    "linear": _add_to_linear,
    "norms": _add_to_norms,
    **{feature: functools.partial(_add_to_kernel, feature) for feature in KERNELS},
    "gguf": _add_to_gguf,
    "experts": _add_to_experts,
    "routing": _add_to_routing,
    "attention": functools.partial(_add_to_method, TritonAttentionImpl, "forward"),
    "latent": functools.partial(
        _add_to_method, TritonMLAImpl, "forward_mqa", scale=lambda result, gain: (result[0] * gain, result[1])
    ),
    "deltanet": functools.partial(_add_to_method, gdn.QwenGatedDeltaNetAttention, "forward_hip"),
}


@one_card
@pytest.mark.parametrize("feature", [feature for feature in LAYERS if feature != "gguf"])
def test_a_call_is_ours_while_it_leaves_a_new_parameter_at_its_default(card, start, config, load, release, feature):
    PARAMETERS[feature](release)
    start(feature)
    built = LAYERS[feature](card, config)
    lines = load(built.layer)
    assert is_ours(feature, lines) and len(lines) == 1
    ours = by_us(built.run)

    release.gain = 2.0
    with vllm_rocm.trace() as calls:
        assert_close(built.run(), 2 * ours)
    assert {call.op for call in calls} <= {"write_kv_cache"}  # That call has no new parameter.
    assert f"leaves calls of {feature} to vLLM" in lines[1] and "gets `gain`" in lines[1]

    release.gain = 1.0
    assert torch.equal(by_us(built.run), ours)


@one_card
@each_feature
def test_a_new_parameter_that_every_call_sets_leaves_the_feature_to_vllm(card, start, config, load, release, feature):
    PARAMETERS[feature](release)
    release.gain = 2.0
    start(feature)
    warning, *_, taken = load(LAYERS[feature](card, config).layer)
    assert warning.startswith(f"WARNING vllm_rocm leaves {feature} to vLLM") and "gets `gain`" in warning
    assert "took over nothing" in taken


@one_card
@pytest.mark.parametrize("feature", ["norms", "fp8", "mxfp4"])
@pytest.mark.parametrize("gain", [1.0, 2.0])
def test_a_call_with_a_new_parameter_compiles_as_one_graph(card, start, config, load, release, feature, gain):
    def forward_native(self, x, residual=None, gain=1.0):
        return usual(self, x, residual) if gain == 1 else usual(self, x, residual) * gain

    def apply_weights(self, layer, x, bias=None, gain=1.0):
        return torch.nn.functional.linear(x.float(), layer.values, bias.float()).half() * gain

    if feature == "norms":
        usual = layernorm.RMSNorm.forward_native
        release.patch.setattr(layernorm.RMSNorm, "forward_native", forward_native)
    else:
        release.patch.setattr(KERNELS[feature], "apply_weights", apply_weights)
        release.wrap(
            KERNELS[feature],
            "process_weights_after_loading",
            lambda _, k, layer: vars(layer).update(values=k.values(layer)),
        )
    start(feature)
    layer = LAYERS[feature](card, config).layer
    assert is_ours(feature, load(layer))
    x = card.randn(3, 96 if feature == "norms" else 512, dtype=HALF)
    if feature == "norms":
        call = functools.partial(layer, gain=gain)
    else:
        (kernel,) = (each for each in vars(layer.scheme).values() if isinstance(each, LinearKernel))

        def call(x):
            return kernel.apply_weights(layer, x, layer.bias, gain=gain)

    compiled = torch.compile(lambda x: call(x), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close((by_us if gain == 1 else by_vllm)(lambda: compiled(x)), gain * layer(x))


@one_card
@pytest.mark.parametrize("case", ["asymmetric", "awq", "awq_small_groups"])
def test_vllms_kernel_gets_the_zero_points_back(card, start, config, load, release, case):
    def awq_gemm(x, qweight, scales, qzeros, _):
        """vLLM's Triton kernel takes no groups of 16."""
        return (x.float() @ vllm_rocm.Int4Weight.from_awq(qweight, qzeros, scales).dequantize().float().T).half()

    release.patch.setattr(layers.ops, "awq_gemm", awq_gemm)
    _add_to_kernel("int4", release)
    _add_to_method(AutoAWQLinearMethod, "apply", release)
    start("int4")
    built = LAYERS["int4"](card, config, case)
    ours = by_us(built.run)
    release.gain = 2.0
    assert_close(by_vllm(built.run), 2 * ours)
    assert any("keeps a second copy of the weights" in line for line in load())


@pytest.mark.parametrize("card", ["gfx942"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "width"),
    [
        *((kind, 128) for kind in ("awq", "compressed_zeros", "fp8_tensor")),
        *((kind, 128) for kind in ("W8A16", "gptq 8 symmetric", "W8A8", "modelopt nvfp4")),
        ("fp8_block", 192),
    ],
)
def test_vllms_method_gets_the_experts_as_they_were_loaded(start, config, release, kind, width):
    def parameters(layer):
        return {name: (each.dtype, each.data.flatten().view(torch.uint8)) for name, each in layer.named_parameters()}

    def loaded():
        config.compilation_config.static_forward_context.clear()
        torch.manual_seed(0)
        return (test_other_widths.experts if kind in test_other_widths.KINDS else test_experts.loaded)(kind, width)[0]

    if width % 128:  # The second rank's share starts inside a block.
        release.patch.setattr(parallel_state, "_TP", SimpleNamespace(rank_in_group=1, world_size=2, device="cpu"))
        width *= 2
    if kind in test_other_widths.KINDS:
        built = test_experts.built_as(config_for(test_other_widths.KINDS[kind][0]), prefix=test_other_widths.EXPERTS)
    else:
        built = test_experts.built(kind, width)
    theirs = type(built.routed_experts.quant_method)
    release.wrap(theirs, "process_weights_after_loading", lambda *_: None)
    release.add_parameter(theirs, "apply", lambda layer, gain: layer, body=lambda method, layer, **_: layer)
    as_loaded = parameters(loaded())
    start("experts")
    layer = loaded()
    arguments = dict.fromkeys(["x", "topk_weights", "topk_ids", "shared_experts", "shared_experts_input"])
    their_layer = layer.quant_method.apply(layer=layer, gain=2.0, **arguments)
    assert their_layer is not layer
    for name, (dtype, bits) in parameters(their_layer).items():
        assert dtype == as_loaded[name][0] and torch.equal(bits, as_loaded[name][1]), name


@one_card
def test_a_call_that_neither_can_compute_raises(card, start, config, release):
    PARAMETERS["latent"](release)
    start("latent")
    prompts = LAYERS["latent"](card, config, STEPS)
    release.gain = 2.0
    with pytest.raises(HookChangedError, match="vLLM has no kernel.*VLLM_ROCM_PLUGIN"):
        prompts.run()


@one_card
def test_a_gguf_layer_can_not_go_back_to_the_files_blocks_for_one_call(card, start, config, release):
    PARAMETERS["gguf"](release)
    start("gguf")
    built = LAYERS["gguf"](card, config)
    by_us(built.run)
    release.gain = 2.0
    with pytest.raises(HookChangedError, match="VLLM_ROCM_PLUGIN to a list of features without gguf"):
        built.run()


@one_card
@pytest.mark.parametrize("feature", [*KERNELS, "experts"])
def test_a_new_parameter_of_the_conversion_hands_the_layer_over(card, start, config, load, release, feature):
    kind = KERNELS.get(feature, UnquantizedFusedMoEMethod)
    release.add_parameter(kind, "process_weights_after_loading", lambda result, gain: gains.append(gain))
    release.pass_to_method(
        FusedMoEMethodBase if feature == "experts" else LinearKernel, "process_weights_after_loading"
    )
    gains = []
    start(feature)
    assert is_ours(feature, load(LAYERS[feature](card, config).layer))
    config.compilation_config.static_forward_context.clear()
    release.gain = 2.0
    assert "took over nothing" in load(LAYERS[feature](card, config).layer)[-1]
    assert gains == [2.0]


@one_card
@pytest.mark.parametrize(
    ("feature", "kind", "name", "our_op"),
    [
        ("attention", TritonAttentionImpl, "do_kv_cache_update", "write_kv_cache"),
        ("deltanet", gdn.QwenGatedDeltaNetAttention, "_forward_core_fused_norm_packed", "gated_delta_rule"),
    ],
)
def test_a_new_parameter_of_an_inner_method(card, start, config, release, feature, kind, name, our_op):
    gains = []
    _add_to_method(kind, name, release, scale=lambda result, gain: gains.append(gain))
    start(feature)
    built = LAYERS[feature](card, config)
    with vllm_rocm.trace() as calls:
        ours = built.run()
    assert our_op in {call.op for call in calls} and not gains
    release.gain = 2.0
    with vllm_rocm.trace() as calls:
        assert_close(built.run(), ours)
    assert our_op not in {call.op for call in calls} and set(gains) == {2.0}


@one_card
@pytest.mark.parametrize(
    ("kind", "name"), [(RoutedExperts, "_get_quant_method"), (UnquantizedFusedMoEMethod, "maybe_roundup_sizes")]
)
def test_a_new_parameter_that_is_met_while_experts_are_built(card, start, config, load, release, kind, name):
    release.add_parameter(kind, name, lambda result, gain: result)
    release.pass_to_method(kind, name)
    start("experts")
    assert_only_the_default_is_ours(card, config, load, release, "experts")


@one_card
@pytest.mark.parametrize("gain", [1.0, 2.0])
def test_a_new_parameter_of_the_search_for_a_kernel(card, start, config, release, gain):
    def is_supported(cls, compute_capability=None, gain=1.0):
        return True, None

    release.patch.setattr(kernels.MPLinearKernel, "is_supported", classmethod(is_supported))
    start("int4")
    ours = kernels._POSSIBLE_KERNELS[PlatformEnum.ROCM][0]
    assert ours.is_supported(103, gain)[0] == (gain == 1)


@one_card
def test_no_call_is_wrapped_on_the_release_that_the_plugin_was_written_for(start):
    """A wrapper costs time in every call. On a later release, this names the methods that have gained parameters."""
    start()
    modules = [module for name, module in sys.modules.items() if name.startswith("vllm_rocm._vllm.")]
    kinds = {kind for module in modules for kind in vars(module).values() if isinstance(kind, type)}
    methods = ((kind, name) for kind in kinds if kind.__module__.startswith("vllm_rocm.") for name in vars(kind))
    assert not [(kind.__name__, name) for kind, name in methods if signatures.is_adapted(getattr(kind, name, None))]


# A constructor gains a parameter, or a dataclass a field.


@one_card
@pytest.mark.parametrize(
    ("feature", "kind"),
    [
        ("norms", layernorm.RMSNorm),
        ("int4", kernels.MPLinearKernel),
        ("fp8", TorchFp8Kernel),
        ("mxfp4", LinearKernel),
        ("experts", RoutedExperts),
        ("attention", Attention),
        ("attention", TritonAttentionImpl),
        ("latent", MLAAttention),
        ("latent", TritonMLAImpl),
        ("deltanet", gdn.QwenGatedDeltaNetAttention),
    ],
)
def test_a_layer_is_ours_while_it_leaves_a_new_option_at_its_default(card, start, config, load, release, feature, kind):
    release.add_parameter(kind, "__init__", lambda result, gain: None)
    start(feature)
    if feature in KERNELS:
        release.pass_to_kernels()
    else:
        release.patch.setattr(kind, "__init__", release.passing_gain(kind.__init__))
    assert_only_the_default_is_ours(card, config, load, release, feature)


@one_card
@pytest.mark.parametrize("feature", [*KERNELS, "experts"])
def test_a_layer_is_ours_while_its_config_leaves_a_new_field_at_its_default(
    card, start, config, load, release, feature
):
    fp8_config = getattr(kernels, "Fp8LinearLayerConfig", None) or kernels.FP8ScaledMMLinearLayerConfig
    kinds = {"int4": kernels.MPLinearLayerConfig, "fp8": fp8_config, "mxfp4": kernels.MxFp4LinearLayerConfig}
    kinds |= {"integers": kernels.MPLinearLayerConfig, "nvfp4": kernels.NvFp4LinearLayerConfig}
    release.add_field(kinds.get(feature, FusedMoEConfig))
    start(feature)
    assert_only_the_default_is_ours(card, config, load, release, feature)


def assert_only_the_default_is_ours(card, config, load, release, feature):
    built = LAYERS[feature](card, config)
    assert is_ours(feature, load(built.layer))
    by_us(built.run)
    config.compilation_config.static_forward_context.clear()
    release.gain = 2.0
    built = LAYERS[feature](card, config)
    *_, reason, taken = load(built.layer)
    assert f" {feature} to vLLM where" in reason and "gets `gain`" in reason and "took over nothing" in taken
    if feature != "experts":  # vLLM's own need its compiled library.
        assert by_vllm(built.run).isfinite().all()


@one_card
@pytest.mark.parametrize(
    ("feature", "kind"),
    [
        ("attention", TritonAttentionMetadata),
        ("latent", mla_attention.MLACommonMetadata),
        ("latent", mla_attention.MLACommonDecodeMetadata),
        ("deltanet", GDNAttentionMetadata),
    ],
)
def test_a_batch_is_ours_while_it_leaves_a_new_field_at_its_default(card, start, config, load, release, feature, kind):
    release.add_field(kind)
    start(feature)
    built = LAYERS[feature](card, config)
    lines = load(built.layer)
    ours = by_us(built.run)
    release.gain = 2.0
    with vllm_rocm.trace() as calls:
        assert_close(built.run(), ours)
    assert {call.op for call in calls} <= {"write_kv_cache"}
    assert f"leaves calls of {feature} to vLLM" in lines[-1] and f"{kind.__name__} gets `gain`" in lines[-1]


@one_card
@pytest.mark.parametrize("use_mla", [False, True])
@pytest.mark.parametrize(("gain", "package"), [(1.0, "vllm_rocm"), (2.0, "vllm")])
def test_a_backend_is_ours_while_its_description_leaves_a_new_field_at_its_default(start, use_mla, gain, package):
    known = AttentionSelectorConfig(576 if use_mla else 64, HALF, "auto", None, use_mla)
    changed = collections.namedtuple("Description", [*known._fields, "gain"], defaults=[1.0])
    changed._asdict = lambda _: known._asdict()  # These go to a function that the release would have changed too.
    start()
    assert current_platform.get_attn_backend_cls(None, changed(*known, gain)).startswith(f"{package}.")


def test_a_field_without_a_default_is_never_ignored():
    record = dataclasses.make_dataclass("Config", ["size", "gain"])(8, None)
    assert "gets `gain`" in signatures.new_field(record, "size")


def test_a_parameter_may_be_added_before_the_others_and_a_default_may_change(logged):
    def theirs(x, gain=1.0, bias=5):
        return "theirs"

    call = signatures.adapted("linear", lambda x, bias=0: x + bias, theirs, theirs)
    assert [call(1), call(1, 1, 2), call(1, bias=3), call(1, 2.0), call(1, torch.ones(2))] == [6, 3, 4] + ["theirs"] * 2
