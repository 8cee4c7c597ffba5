// The norm ops. Each checks its arguments and launches.
#pragma once

#include "torch/argument.h"

namespace vllm_rocm::ops {

void rms_norm(const Tensor& out, const Tensor& input, const Tensor& weight, double epsilon);
void fused_add_rms_norm(const Tensor& input, const Tensor& residual, const Tensor& weight, double epsilon);
void gated_rms_norm(const Tensor& out, const Tensor& input, const Tensor& z, const Tensor& weight, double epsilon,
                    int64_t activation);

// The Python functions call these two. The weight is optional and has an offset, and `norm` allocates its output.
Tensor norm(const Tensor& input, const OptionalTensor& z, const OptionalTensor& weight, const OptionalTensor& rstd,
            double epsilon, double weight_offset, int64_t activation);
void add_norm(const Tensor& input, const Tensor& residual, const OptionalTensor& weight, double epsilon,
              double weight_offset);

// branch.h has the formula. The norms of two branches have the epsilon and the offset of the one after their sum.
// Without a `next_weight`, the second result has no rows.
std::tuple<Tensor, Tensor> add_branch(const Tensor& residual, const Tensor& branch, const Tensor& weight,
                                      double epsilon, double weight_offset, const OptionalTensor& second,
                                      const OptionalTensor& first_weight, const OptionalTensor& second_weight,
                                      const OptionalTensor& scale, const OptionalTensor& next_weight,
                                      double next_epsilon, double next_offset);

}  // namespace vllm_rocm::ops
