// The schemas of this folder's private ops.
#pragma once

#include "gemm/op.h"
#include "torch/schema.h"

namespace vllm_rocm {

inline const Op kGemmSchemas[] = {
    {"dense_gemm", "(Tensor x, Tensor w, Tensor? bias, int op, int choice) -> Tensor", TORCH_BOX(&ops::dense_gemm)},
    {"fp8_gemm", "(Tensor x, Tensor w, Tensor? bias, Tensor! out, Tensor scale_a, Tensor scale_b, int choice) -> ()",
     TORCH_BOX(&ops::fp8_gemm)},
    {"quantized_gemm",
     "(Tensor x, int format, Tensor w, Tensor scales, Tensor? zeros, Tensor? bias, int choice) -> Tensor",
     TORCH_BOX(&ops::quantized_gemm)},
    {"dequantize", "(Tensor x, int format, Tensor w, Tensor scales, Tensor? zeros) -> Tensor",
     TORCH_BOX(&ops::dequantize)},
    {"fused_linear",
     "(Tensor x, Tensor? norm_weight, float epsilon, float offset, int activation, Tensor? residual, int format, "
     "Tensor? w0, "
     "Tensor? scales0, Tensor? zeros0, Tensor? bias0, Tensor? w1, Tensor? scales1, Tensor? zeros1, Tensor? bias1, "
     "Tensor? w2, Tensor? scales2, Tensor? zeros2, Tensor? bias2, int choice) -> Tensor",
     TORCH_BOX(&ops::fused_linear)},
    {"linear_by_head", "(Tensor! out, Tensor x, Tensor w) -> ()", TORCH_BOX(&ops::linear_by_head)},
};

}  // namespace vllm_rocm
