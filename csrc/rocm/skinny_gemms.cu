// This file has the name that it has in vLLM, but it is host code. The kernels are in gemm/.
#include "skinny_gemms.h"

#include "gemm/op.h"

namespace vllm_rocm::ops {
namespace {

// These entry points take only a matrix as X.
const Tensor& matrix(GemmOpId op, const Tensor& x) {
  if (!x.defined() || x.dim() != 2) {
    Argument(kGemmOps[op].name, kGemmOps[op].x_name, x).require_rank(2, 2);
  }
  return x;
}

// The count is a hint that the planner does not need, because it asks the device.
void check_cu_count(GemmOpId op, int64_t cu_count) {
  if (cu_count <= 0) {
    refuse(kGemmOps[op].name, "CuCount is ", cu_count, "; expected a positive count");
  }
}

Tensor dense(GemmOpId op, const Tensor& x, const Tensor& w, const OptionalTensor& bias) {
  return dense_gemm(matrix(op, x), w, bias, op, kDefaultChoice);
}

}  // namespace

Tensor LLMM1(const Tensor& in_a, const Tensor& in_b, int64_t rows_per_block) {
  return dense_gemm(matrix(kLlmm1, in_b), in_a, std::nullopt, kLlmm1, rows_per_block);
}

Tensor wvSplitK(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, int64_t cu_count) {
  check_cu_count(kWvSplitK, cu_count);
  return dense(kWvSplitK, in_b, in_a, in_bias);
}

Tensor wvSplitKrc(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, int64_t cu_count) {
  check_cu_count(kWvSplitKrc, cu_count);
  return dense(kWvSplitKrc, in_a, in_b, in_bias);
}

void wvSplitKQ(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, const Tensor& out_c,
               const Tensor& scale_a, const Tensor& scale_b, int64_t cu_count) {
  check_cu_count(kWvSplitKQ, cu_count);
  fp8_gemm(matrix(kWvSplitKQ, in_b), in_a, in_bias, out_c, scale_a, scale_b, kDefaultChoice);
}

Tensor wvSplitK_int4_g(const Tensor& in_a, const Tensor& in_b, const Tensor& in_scale,
                       const OptionalTensor& in_zero_points, const OptionalTensor& in_bias, int64_t cu_count,
                       int64_t group_size) {
  check_cu_count(kWvSplitKInt4G, cu_count);
  return vllm_int4_gemm(matrix(kWvSplitKInt4G, in_b), in_a, in_scale, in_zero_points, in_bias, group_size,
                        kDefaultChoice);
}

Tensor gemv_f16_rdna2(const Tensor& x, const Tensor& w, const OptionalTensor& bias) {
  return dense(kGemvF16Rdna2, x, w, bias);
}

Tensor rdna_gemm_smallm(const Tensor& x, const Tensor& w) { return dense(kRdnaGemmSmallm, x, w, std::nullopt); }

Tensor skinny_gemm(const Tensor& x, const Tensor& w, const OptionalTensor& bias) {
  return dense(kSkinnyGemm, x, w, bias);
}

}  // namespace vllm_rocm::ops
