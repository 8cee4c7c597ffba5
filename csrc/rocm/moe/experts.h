// What the kernels know of an expert: its rows, its bias and its activation.
#pragma once

#include "gemm/epilogue.h"
#include "moe/launch.h"

namespace vllm_rocm {

// Past the last column, a tile repeats that one.
DEVICE uint32_t row_in_expert(const ExpertArgs& args, int column, bool is_up) {
  return min_of(column, args.gemm.out.m - 1) * args.row_step + (is_up ? args.up_offset : 0);
}

template <class Format>
DEVICE typename Format::Row expert_row(const ExpertArgs& args, uint32_t expert, uint32_t row, bool pin,
                                       bool pin_tables) {
  const GemmArgs& gemm = args.gemm;
  if constexpr (Format::kTraits.has_groups) {
    return {gemm.w, gemm.groups, expert * args.expert_rows + row, pin, pin_tables};
  } else {
    return {{gemm.w.data + expert * args.expert_stride, gemm.w.stride}, gemm.groups, row, pin, pin_tables};
  }
}

DEVICE float expert_bias(const EpilogueArgs& out, uint32_t expert, uint32_t row) {
  const Bias& bias = out.bias;
  return bias.data ? widen_half(bias.data[expert * bias.row_stride + row * bias.col_stride], out.dtype) : 0.0f;
}

DEVICE float gated(Activation activation, float gate, float up) {
  if (activation != Activation::kGptOss) {
    return activated(activation, gate) * up;
  }
  // Comparisons keep a NaN, which the hardware's minimum would drop.
  constexpr float kLimit = 7.0f;
  gate = gate > kLimit ? kLimit : gate;
  up = up > kLimit ? kLimit : up < -kLimit ? -kLimit : up;
  return times_sigmoid(gate, 1.702f * gate) * (up + 1.0f);
}

// What a token's sum starts from: its residual and its shared expert.
DEVICE float first_term(const EpilogueArgs& out, const SharedExpert& shared, int64_t token, int column) {
  const int64_t at = token * out.m + column;
  const uint16_t residual = out.residual ? out.residual[at] : 0;
  const uint16_t expert = shared.y ? shared.y[at] : 0;
  const float logit = shared.y ? shared.logits[token * shared.logit_stride] : 0.0f;
  return widen_half(residual, out.dtype) + times_sigmoid(widen_half(expert, out.dtype), logit);
}

}  // namespace vllm_rocm
