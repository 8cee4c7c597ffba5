// The GEMM ops. Each checks its arguments, plans and launches.
//
// x may have any rank, which spares the Python functions two views a call. A `choice` that is not negative is a
// GemmChoice code, and replaces the planner's. A `format` is the id of a WeightFormat.
#pragma once

#include "gemm/support.h"
#include "torch/argument.h"

namespace vllm_rocm::ops {

inline constexpr int64_t kDefaultChoice = -1;

// `op` is a GemmOpId. For kLlmm1, `choice` is its rows_per_block.
Tensor dense_gemm(const Tensor& x, const Tensor& w, const OptionalTensor& bias, int64_t op, int64_t choice);

void fp8_gemm(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const Tensor& out, const Tensor& scale_a,
              const Tensor& scale_b, int64_t choice);

// wvSplitK_int4_g, whose scales have the dtype of x.
Tensor vllm_int4_gemm(const Tensor& x, const Tensor& w, const Tensor& scales, const OptionalTensor& zeros,
                      const OptionalTensor& bias, int64_t group_size);

// These two take a weight of any quantized format. The second returns it as [m, k] in the dtype of x.
Tensor quantized_gemm(const Tensor& x, int64_t format, const Tensor& w, const Tensor& scales,
                      const OptionalTensor& zeros, const OptionalTensor& bias, int64_t choice);
Tensor dequantize(const Tensor& x, int64_t format, const Tensor& w, const Tensor& scales, const OptionalTensor& zeros);

// Multiplies x, after RMSNorm if there is a `norm_weight`, by up to three weights of one format.
// The results lie side by side, or with an Activation the first gates the second. The residual is added last.
Tensor fused_linear(const Tensor& x, const OptionalTensor& norm_weight, double epsilon, double weight_offset,
                    int64_t activation, const OptionalTensor& residual, int64_t format, const OptionalTensor& w0,
                    const OptionalTensor& scales0, const OptionalTensor& zeros0, const OptionalTensor& bias0,
                    const OptionalTensor& w1, const OptionalTensor& scales1, const OptionalTensor& zeros1,
                    const OptionalTensor& bias1, const OptionalTensor& w2, const OptionalTensor& scales2,
                    const OptionalTensor& zeros2, const OptionalTensor& bias2, int64_t choice);

// `x` is [n, heads, k], `w` [heads, m, k] and `out` [n, heads, m].
void linear_by_head(const Tensor& out, const Tensor& x, const Tensor& w);

void int4_dequantize(const Tensor& out, const Tensor& w, const Tensor& scales, const OptionalTensor& zeros,
                     int64_t group_size);

}  // namespace vllm_rocm::ops
