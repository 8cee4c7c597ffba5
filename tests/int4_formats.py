"""Packers written from each format's description, one nibble at a time, sharing nothing with the product."""

from dataclasses import dataclass

import torch

from vllm_rocm import Int4Weight

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def words(values, bit_of):
    """Packs the last dimension. Element j of each eight goes to bit `bit_of(j)`."""
    values = torch.nn.functional.pad(values.long(), (0, -values.shape[-1] % 8))
    return sum(values[..., j::8] << bit_of(j) for j in range(8)).to(torch.int32).contiguous()


def in_order(values):
    return words(values, lambda j: 4 * j)


@dataclass
class Quantized:
    q: torch.Tensor  # [m, k]
    zeros: torch.Tensor | None  # [m, groups]
    scales: torch.Tensor
    g_idx: torch.Tensor | None = None

    @classmethod
    def random(cls, m, k, group, dtype, device="cpu", zeros=True):
        """Scales are powers of two, so that products with small integers are exact."""
        shape = m, k // group
        scales = (2.0 ** torch.randint(-2, 1, shape, device=device)).to(dtype)
        return cls(
            torch.randint(16, (m, k), device=device), torch.randint(16, shape, device=device) if zeros else None, scales
        )

    @property
    def group(self):
        return self.q.shape[1] // self.scales.shape[1]

    @property
    def zero_values(self):
        return torch.full_like(self.scales, 8, dtype=torch.int64) if self.zeros is None else self.zeros

    def dense(self):
        g_idx = (
            torch.arange(self.q.shape[1], device=self.q.device) // self.group
            if self.g_idx is None
            else self.g_idx.long()
        )
        return (self.q - self.zero_values[:, g_idx]) * self.scales[:, g_idx].double()

    def raw(self):
        """The weight, scales and zero points of wvSplitK_int4_g."""
        zeros = None if self.zeros is None else in_order(self.zeros.T).T.contiguous()
        return words(self.q, lambda j: 4 * (j // 2) + 16 * (j % 2)), self.scales, zeros

    def gptq(self, v2=False):
        stored = self.zero_values if v2 else (self.zero_values - 1) % 16
        return in_order(self.q).T.contiguous(), in_order(stored.T), self.scales.T.contiguous(), self.g_idx

    def awq(self):
        qweight, qzeros = (words(t.T, lambda j: 4 * AWQ_ORDER.index(j)) for t in (self.q, self.zero_values))
        return qweight, qzeros, self.scales.T.contiguous()

    def compressed_tensors(self):
        return in_order(self.q), self.scales, self.raw()[2], self.g_idx


FORMATS = {
    "gptq": lambda q: Int4Weight.from_gptq(*q.gptq()),
    "gptq_v2": lambda q: Int4Weight.from_gptq(*q.gptq(v2=True), v2=True),
    "awq": lambda q: Int4Weight.from_awq(*q.awq()),
    "compressed_tensors": lambda q: Int4Weight.from_compressed_tensors(*q.compressed_tensors()),
}
