// The ops of a mixture of experts. Each checks its arguments, plans and launches.
#pragma once

#include <tuple>

#include "torch/argument.h"

namespace vllm_rocm::ops {

// A quantized weight has the experts' rows in one matrix. `activation` is an Activation. A `choice`
// that is not negative is a MoeChoice code, and replaces the planner's. `shared` is a shared expert's result, and is
// multiplied by the sigmoid of `shared_logits`.
Tensor moe(const Tensor& x, const Tensor& weights, const Tensor& ids, int64_t gate_up_format, const Tensor& gate_up,
           const OptionalTensor& gate_up_scales, const OptionalTensor& gate_up_zeros,
           const OptionalTensor& gate_up_bias, int64_t down_format, const Tensor& down,
           const OptionalTensor& down_scales, const OptionalTensor& down_zeros, const OptionalTensor& down_bias,
           int64_t activation, bool interleaved, const OptionalTensor& residual, const OptionalTensor& shared,
           const OptionalTensor& shared_logits, bool may_round_weights, int64_t choice);

// Returns the weights and the ids.
std::tuple<Tensor, Tensor> select_experts(const Tensor& logits, const OptionalTensor& bias, int64_t top_k, bool sigmoid,
                                          bool renormalize, int64_t groups, int64_t top_groups, double scale);

// Returns x after RMSNorm, and its product with w in fp32. A `shared_gate` is one more row of w.
std::tuple<Tensor, Tensor> router_logits(const Tensor& x, const Tensor& norm_weight, double epsilon,
                                         double weight_offset, const Tensor& w, const OptionalTensor& bias,
                                         const OptionalTensor& shared_gate);

}  // namespace vllm_rocm::ops
