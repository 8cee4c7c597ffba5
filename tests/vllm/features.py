"""A layer of each feature, built as a model builds it, and a forward pass through it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from vllm.config import CompilationMode
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.platforms import PlatformEnum

from tests.vllm import (
    test_experts,
    test_float_weights,
    test_gguf,
    test_int4,
    test_linear,
    test_norms,
    test_other_widths,
)
from tests.vllm.layers import gguf_layer
from vllm_rocm import BlockWeight, Mxfp4Weight
from vllm_rocm._vllm.attention.latent import NoExpandedPrefill
from vllm_rocm._vllm.checks.batches import DECODE_STEPS, LENGTH, NAME, SEQUENCES, stepped
from vllm_rocm._vllm.checks.sandbox import Sandbox

HALF = torch.float16


class Built(NamedTuple):
    layer: torch.nn.Module
    run: Callable[[], torch.Tensor]  # The same inputs each time.


class _TorchKernel:
    """vLLM's own kernels for these formats need a GPU or amd-quark. This one reads the checkpoint's layout."""

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        return (F.linear(x.float(), self.values(layer)) + (0 if bias is None else bias)).to(x.dtype)


class TorchFp8Kernel(_TorchKernel, LinearKernel):
    def __init__(self, config, layer_param_names):
        self.config = config

    def values(self, layer):
        return layer.weight.float().T * layer.weight_scale


class TorchMxfp4Kernel(_TorchKernel, kernels.MxFp4LinearKernel):
    def values(self, layer):
        return Mxfp4Weight(layer.weight.data, layer.weight_scale.data).dequantize().float()


class TorchNvfp4Kernel(_TorchKernel, kernels.NvFp4LinearKernel):
    def values(self, layer):
        return BlockWeight.from_nvfp4(
            layer.weight.data, layer.weight_scale.data, layer.weight_global_scale.data
        ).dequantize()


def list_torch_kernels(monkeypatch):
    monkeypatch.setitem(kernels._POSSIBLE_NVFP4_KERNELS, PlatformEnum.ROCM, [TorchNvfp4Kernel])
    monkeypatch.setitem(kernels._POSSIBLE_WFP8A16_KERNELS, PlatformEnum.ROCM, [TorchFp8Kernel])
    monkeypatch.setitem(kernels._POSSIBLE_MXFP4_KERNELS, PlatformEnum.ROCM, [TorchMxfp4Kernel])


def _with_input(card, layer, width):
    x = card.randn(3, width, dtype=HALF)
    return Built(layer, lambda: layer(x))


def _norms(card, config):
    config.compilation_config.mode = CompilationMode.NONE  # Or Inductor would keep it.
    return _with_input(card, test_norms.built(test_norms.RMSNorm, HALF), test_norms.WIDTH)


def _int4(card, config, case="gptq"):
    layer = test_int4.loaded(case, test_int4.checkpoint(case, HALF), torch.zeros(96, dtype=HALF))
    return _with_input(card, layer, test_int4.K)


def _experts(card, config):
    layer, _ = test_experts.loaded("dense")
    arguments = card.randn(3, test_experts.HIDDEN, dtype=HALF), torch.rand(3, 2), test_experts.chosen(3)
    return Built(layer, lambda: layer.forward_modular(*arguments))


def _routing(card, config):
    layer = torch.nn.Module()
    layer.router = GroupedTopKRouter(4, 32, 8, 3, scoring_func="sigmoid", e_score_correction_bias=torch.randn(32) / 8)
    arguments = card.randn(3, 8, dtype=HALF), torch.randn(3, 32)

    def run():
        with torch.compiler.set_stance("force_eager"):
            return layer.router.select_experts(*arguments)[0].sort().values

    return Built(layer, run)


def _decoding(box, layer, *shapes, steps=DECODE_STEPS, **options):
    inputs = [box.random(SEQUENCES, LENGTH, *shape) for shape in shapes]

    def run():
        box.config.compilation_config.static_forward_context[NAME] = layer
        return torch.cat([step.got for step in stepped(box, layer, inputs, inputs[0], steps, **options)])

    return Built(layer, run)


def _box(config):
    config.compilation_config.static_forward_context.pop(NAME, None)
    return Sandbox(config, HALF, torch.device("cpu"))


def _attention(card, config):
    box = _box(config)
    return _decoding(box, box.build(Attention, 4, 64, 0.1, 2, prefix=NAME), [256], [128], [128])


def _latent(card, config, steps=DECODE_STEPS):
    box = _box(config)
    config.model_config.get_head_size = lambda: 576
    expansion = box.linear({"weight": box.random(256, 512) / 16}, 256, 512)
    options = {"prefix": NAME, "prefill_backend_cls": NoExpandedPrefill}
    layer = box.build(MLAAttention, 2, 0.1, 64, 64, 64, None, 512, expansion, **options)
    layer.process_weights_after_loading()
    return _decoding(box, layer, [2, 128], [512], [1, 64], steps=steps, output_shape=lambda n: (n, 128))


def deltanet_layer(config, is_interleaved=True, **changes):
    config.cache_config.enable_prefix_caching = False
    config.cache_config.mamba_block_size = config.model_config.max_model_len
    heads = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 32, "value_head_dim": 32, "conv_kernel_dim": 4}
    settings = transformers.Qwen3NextConfig(hidden_size=64, **{f"linear_{name}": n for name, n in heads.items()})
    settings.update(changes)
    layer = _box(config).build(
        QwenGatedDeltaNetAttention, settings, config, NAME, gqa_interleaved_layout=is_interleaved
    )
    for parameter in layer.parameters():
        parameter.normal_(std=0.25)
    return layer


def _deltanet(card, config):
    return _decoding(_box(config), deltanet_layer(config), [64], steps=DECODE_STEPS[:2])


def _floats(kind):
    return lambda card, config: _with_input(card, test_float_weights.loaded(config, kind)[0], test_float_weights.K)


def _other_width(kind):
    return lambda card, config: _with_input(card, test_other_widths.plain(kind)[0], test_other_widths.K)


def _gguf(card, config):
    return _with_input(card, test_gguf.plain(gguf_layer("Q4_K", 48, test_gguf.K)), test_gguf.K)


# `ops` has no layers, and test_plugin.py has its tests.
LAYERS = {
    "linear": lambda card, config: _with_input(card, test_linear.loaded(card, 16, 64), 64),
    "norms": _norms,
    "int4": _int4,
    "fp8": _floats("compressed_channel"),
    "mxfp4": _floats("mxfp4"),
    "integers": _other_width("W8A16"),
    "nvfp4": _other_width("modelopt nvfp4"),
    "gguf": _gguf,
    "experts": _experts,
    "routing": _routing,
    "attention": _attention,
    "latent": _latent,
    "deltanet": _deltanet,
}
