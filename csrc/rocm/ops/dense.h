// The dense ops: each checks its arguments, plans and launches.
#pragma once

#include "ops/argument.h"

namespace vllm_rocm::ops {

Tensor llmm1(const Tensor& in_a, const Tensor& in_b, int64_t rows_per_block);
Tensor wv_split_k(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, int64_t cu_count);
Tensor wv_split_k_rc(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, int64_t cu_count);
Tensor gemv_f16_rdna2(const Tensor& x, const Tensor& w, const OptionalTensor& bias);
Tensor rdna_gemm_smallm(const Tensor& x, const Tensor& w);
Tensor skinny_gemm(const Tensor& x, const Tensor& w, const OptionalTensor& bias);

// The dispatcher's way into the ops above: x may have any rank, which spares two views a call, and a
// non-negative `choice` (a GemmChoice code) replaces the planner's.
Tensor dense(const Tensor& x, const Tensor& w, const OptionalTensor& bias, int64_t op, int64_t choice);

}  // namespace vllm_rocm::ops
