"""fp8 and MXFP4 checkpoints: what is refused, and with which cause."""

import pytest
import torch

from tests.checkpoints import FP8, LAYER, MXFP4, compressed_floats, edit_config, edit_tensors, write_checkpoint
from vllm_rocm import load_quantized

E4M3 = torch.float8_e4m3fn


def bytes_of(*shape, value=0, dtype=torch.uint8):
    return torch.full(shape, value, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (FP8 | {"weight_block_size": [64, 64]}, r"weight_block_size is \[64, 64\], which is unsupported"),
        (FP8 | {"weight_block_size": None}, r"weight_scale_inv is float32 \[1, 2\], .* a scale for each channel"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"scale_fmt": "e4m3"}, "scale_fmt is 'e4m3'"),
        (FP8 | {"activation_scheme": "smooth"}, "activation_scheme is 'smooth'"),
        (FP8 | {"rotation": "hadamard"}, "the setting rotation is unsupported"),
        ({"quant_method": "mxfp4", "group_size": 16}, "the setting group_size is unsupported"),
        (compressed_floats(strategy="block", block_structure=[1, 32]), r"block_structure is \[1, 32\]"),
        (compressed_floats(group_size=32), "group_size is 32, which is unsupported; expected 128"),
        (compressed_floats("mxfp8-quantized", group_size=32), "format is mxfp8-quantized"),
        (compressed_floats(strategy="channel", symmetric=False), "symmetric is false"),
        (compressed_floats(strategy="channel", dynamic=True), "dynamic is unsupported"),
        (compressed_floats(group_size=128, actorder="group"), "actorder is 'group'"),
        (compressed_floats(num_bits=6), "num_bits is 6"),
        (compressed_floats("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=32), "expected 16"),
        (compressed_floats("mxfp4-pack-quantized", num_bits=4, group_size=16), "group_size is 16"),
        (MXFP4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (MXFP4, "weight is float8_e4m3fn"),
    ],
)
def test_settings_that_are_refused(tmp_path, settings, message):
    write_checkpoint(tmp_path, "fp8_block")
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("fp8_block", {"weight_scale_inv": torch.ones(1, 2)}, r"is float32 \[1, 2\], .* \[2, 1\], a scale for each"),
        ("fp8_block", {"weight_scale_inv": torch.ones(160, 1)}, r"is float32 \[160, 1\]"),
        ("fp8_block", {"weight_scale_inv": bytes_of(2, 1)}, "weight_scale_inv has dtype uint8"),
        ("fp8_block", {"weight_scale_inv": torch.full((2, 1), torch.nan)}, "up_proj: scales holds NaN"),
        ("fp8_block", {"weight_scale_inv": None}, "weight_scale_inv is missing"),
        ("fp8_block", {"weight_scale": torch.ones(2, 1)}, "has both"),
        ("fp8_block", {"weight": None}, "up_proj.weight is missing"),
        ("fp8_block", {"weight": bytes_of(128, 160, dtype=E4M3)}, r"has shape \[128, 160\]; expected \[160, 128\]"),
        ("fp8_block", {"weight": bytes_of(160, 128, value=0x7F, dtype=E4M3)}, "up_proj: codes holds NaN"),
        ("fp8_block", {"weight": bytes_of(160, 128, dtype=torch.float8_e5m2)}, "has dtype float8_e5m2"),
        ("fp8_block", {"weight": bytes_of(160, 128, dtype=torch.float8_e4m3fnuz)}, "(?i)e4m3fnuz"),
        ("fp8_block", {"weight": torch.ones(160, 128)}, "has dtype float32"),
        ("fp8_block", {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale is unsupported"),
        ("compressed_channel", {"weight_zero_point": torch.ones(160, 1).to(E4M3)}, "weight_zero_point is not zero"),
        ("mxfp4", {"weight_scale": bytes_of(160, 4, value=255)}, "up_proj: scales holds 255, which stands for NaN"),
        ("mxfp4", {"weight_scale": bytes_of(160, 8)}, r"not MXFP4: scales has shape \[160, 8\]"),
        ("mxfp4", {"weight_scale": None}, "weight_scale is missing"),
        ("mxfp4", {"weight_packed": bytes_of(8, 64), "weight_scale": bytes_of(8, 4)}, r"holds \[8, 128\] values"),
        ("mxfp4", {"weight_shape": torch.tensor([160, 96])}, r"weight_shape is \[160, 96\]"),
        ("mxfp4", {"weight_global_scale": torch.ones(1)}, "weight_global_scale is unsupported"),
    ],
)
def test_tensors_that_are_refused(tmp_path, kind, changes, message):
    write_checkpoint(tmp_path, kind)
    edit_tensors(tmp_path, {f"{LAYER}.{part}": tensor for part, tensor in changes.items()})
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)
