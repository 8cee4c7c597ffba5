// The schemas of this folder's private ops.
#pragma once

#include "deltanet/op.h"
#include "torch/schema.h"

namespace vllm_rocm {

inline const Op kDeltanetSchemas[] = {
    {"causal_conv1d",
     "(Tensor x0, Tensor? x1, Tensor? x2, Tensor weight, Tensor! state, Tensor cu_seqlens, Tensor slots) -> Tensor",
     TORCH_BOX(&ops::causal_conv1d)},
    {"gated_delta_rule",
     "(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor! state, Tensor cu_seqlens, Tensor slots, Tensor? "
     "a_log, Tensor? dt_bias, Tensor? z, Tensor? norm_weight, float epsilon, bool sigmoid_gate) -> Tensor",
     TORCH_BOX(&ops::gated_delta_rule)},
    {"delta_rule_step",
     "(Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor conv_weight, Tensor! conv_state, Tensor! state, Tensor "
     "cu_seqlens, Tensor slots, Tensor a_log, Tensor dt_bias, Tensor? z, Tensor? norm_weight, float epsilon, bool "
     "sigmoid_gate, Tensor! "
     "counters, bool is_trial) -> Tensor",
     TORCH_BOX(&ops::delta_rule_step)},
    {"delta_rule_drafts",
     "(Tensor! out, Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor conv_weight, Tensor! conv_state, Tensor! "
     "state, Tensor cu_seqlens, Tensor slots, Tensor accepted, Tensor a_log, Tensor dt_bias, Tensor? z, Tensor? "
     "norm_weight, float epsilon, bool sigmoid_gate, Tensor! counters) -> ()",
     TORCH_BOX(&ops::delta_rule_drafts)},
};

}  // namespace vllm_rocm
