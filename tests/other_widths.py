"""Layers of 2, 3 and 8 bits and of NVFP4, packed from each format's description. It shares nothing with the product."""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stream(values, bits):
    """Each row as int32 words, one bit at a time."""
    ones = (values.long()[..., None] >> torch.arange(bits) & 1).flatten(1)
    ones = torch.nn.functional.pad(ones, (0, -ones.shape[1] % 32))
    return (ones.unflatten(1, (-1, 32)) << torch.arange(32)).sum(-1).to(torch.int32)


def integer_layer(packing, bits, m, k, group=32, symmetric=False, act_order=False):
    """A layer's tensors, and its values. `group` may be k, or None for one scale."""
    codes = torch.randint(2**bits, (m, k))
    shape = (m, k // group) if group else (1, 1)
    middle = 2 ** (bits - 1)
    zeros = torch.full(shape, middle) if symmetric else torch.randint(2**bits, shape)
    scales = ((1 + torch.rand(shape)) / 2 ** (bits + 3)).half()
    g_idx = ((torch.randperm(k) if act_order else torch.arange(k)) // (group or k)).int()
    values = (codes - zeros[:, g_idx]) * scales[:, g_idx].float()
    if packing.startswith("gptq"):
        stored = zeros if packing == "gptq_v2" else (zeros - 1) % 2**bits
        parts = {"qweight": stream(codes, bits).T, "qzeros": stream(stored.T, bits), "scales": scales.T, "g_idx": g_idx}
    elif packing == "bytes":
        parts = {"weight": (codes - middle).to(torch.int8), "weight_scale": scales if group else scales.flatten()}
        parts |= {} if symmetric else {"weight_zero_point": (zeros - middle).to(torch.int8)}
    else:
        parts = {"weight_packed": stream(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor([m, k])}
        parts |= {} if symmetric else {"weight_zero_point": stream(zeros.T, bits).T}
    return {name: tensor.contiguous() for name, tensor in parts.items()}, values


def nvfp4_layer(writer, m, k):
    codes = torch.randint(16, (m, k))
    scales = (448 * torch.rand(m, k // 16) ** 2).to(torch.float8_e4m3fn)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    divisor = 8000 * (1 + torch.rand(1))
    factor = (1 + torch.rand(())) / 16000 if writer == "modelopt" else 1 / divisor
    values = E2M1[codes] * (scales.float() * factor).repeat_interleave(16, 1)
    if writer == "modelopt":
        return {
            "weight": packed,
            "weight_scale": scales,
            "weight_scale_2": factor,
            "input_scale": factor.clone(),
        }, values
    return {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": divisor}, values
