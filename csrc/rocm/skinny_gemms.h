// The GEMM entry points under the names, and with the argument order, that vLLM and its RDNA2 fork use.
#pragma once

#include "torch/argument.h"

namespace vllm_rocm::ops {

Tensor LLMM1(const Tensor& in_a, const Tensor& in_b, int64_t rows_per_block);
Tensor wvSplitK(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, int64_t cu_count);
Tensor wvSplitKrc(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, int64_t cu_count);
void wvSplitKQ(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, const Tensor& out_c,
               const Tensor& scale_a, const Tensor& scale_b, int64_t cu_count);
Tensor wvSplitK_int4_g(const Tensor& in_a, const Tensor& in_b, const Tensor& in_scale,
                       const OptionalTensor& in_zero_points, const OptionalTensor& in_bias, int64_t cu_count,
                       int64_t group_size);
Tensor gemv_f16_rdna2(const Tensor& x, const Tensor& w, const OptionalTensor& bias);
Tensor rdna_gemm_smallm(const Tensor& x, const Tensor& w);

// Not vLLM's. It takes fp16 and bf16 on every arch.
Tensor skinny_gemm(const Tensor& x, const Tensor& w, const OptionalTensor& bias);

}  // namespace vllm_rocm::ops
