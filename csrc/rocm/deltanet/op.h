// Gated DeltaNet's ops. Each checks its arguments, plans and launches.
#pragma once

#include "torch/argument.h"

namespace vllm_rocm::ops {

// The channels are those of x0, x1 and x2 in turn, each [tokens, groups, width]. Returns [tokens, channels].
Tensor causal_conv1d(const Tensor& x0, const OptionalTensor& x1, const OptionalTensor& x2, const Tensor& weight,
                     const Tensor& state, const Tensor& cu_seqlens, const Tensor& slots);

// `g` and `beta` are [tokens, key heads, value heads of each], and `z` has the values' head size too. With `a_log` and
// `dt_bias`, they are the projection's a and b. With `z` and `norm_weight`, the gated RMSNorm follows.
Tensor gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
                        const Tensor& state, const Tensor& cu_seqlens, const Tensor& slots, const OptionalTensor& a_log,
                        const OptionalTensor& dt_bias, const OptionalTensor& z, const OptionalTensor& norm_weight,
                        double epsilon);

}  // namespace vllm_rocm::ops
