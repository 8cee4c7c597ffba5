// Gated DeltaNet's ops. Each checks its arguments, plans and launches.
#pragma once

#include "torch/argument.h"

namespace vllm_rocm::ops {

// The channels are those of x0, x1 and x2 in turn, each [tokens, groups, width]. Returns [tokens, channels].
Tensor causal_conv1d(const Tensor& x0, const OptionalTensor& x1, const OptionalTensor& x2, const Tensor& weight,
                     const Tensor& state, const Tensor& cu_seqlens, const Tensor& slots);

// `g` and `beta` are [tokens, key heads, value heads of each], and `z` has the values' head size too. With `a_log` and
// `dt_bias`, they are the projection's a and b. With `z` and `norm_weight`, the gated RMSNorm follows. Its gate is
// SiLU, or with `sigmoid_gate` a sigmoid.
Tensor gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
                        const Tensor& state, const Tensor& cu_seqlens, const Tensor& slots, const OptionalTensor& a_log,
                        const OptionalTensor& dt_bias, const OptionalTensor& z, const OptionalTensor& norm_weight,
                        double epsilon, bool sigmoid_gate);

// Both of those in one launch, for sequences of few tokens. `q`, `k` and `v` are the convolution's inputs, in the order
// of its channels, and `v` has the shape of `z`. A trial leaves both states as they were.
Tensor delta_rule_step(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& a, const Tensor& b,
                       const Tensor& conv_weight, const Tensor& conv_state, const Tensor& state,
                       const Tensor& cu_seqlens, const Tensor& slots, const Tensor& a_log, const Tensor& dt_bias,
                       const OptionalTensor& z, const OptionalTensor& norm_weight, double epsilon, bool sigmoid_gate,
                       const Tensor& counters, bool is_trial);

// Such a step that leaves a state after each token, as drafts.h draws it. `slots` is [sequences, columns], and slot 0
// is padding. `out` is [tokens, value heads, head size].
void delta_rule_drafts(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& a,
                       const Tensor& b, const Tensor& conv_weight, const Tensor& conv_state, const Tensor& state,
                       const Tensor& cu_seqlens, const Tensor& slots, const Tensor& accepted, const Tensor& a_log,
                       const Tensor& dt_bias, const OptionalTensor& z, const OptionalTensor& norm_weight,
                       double epsilon, bool sigmoid_gate, const Tensor& counters);

}  // namespace vllm_rocm::ops
