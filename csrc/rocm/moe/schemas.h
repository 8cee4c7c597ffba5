// The schemas of this folder's private ops.
#pragma once

#include "moe/op.h"
#include "torch/schema.h"

namespace vllm_rocm {

inline const Op kMoeSchemas[] = {
    {"moe",
     "(Tensor x, Tensor weights, Tensor ids, int gate_up_format, Tensor gate_up, Tensor? gate_up_scales, Tensor? "
     "gate_up_zeros, Tensor? "
     "gate_up_bias, int down_format, Tensor down, Tensor? down_scales, Tensor? down_zeros, Tensor? down_bias, int "
     "activation, bool "
     "interleaved, Tensor? residual, Tensor? shared, Tensor? shared_logits, bool may_round_weights, int choice) -> "
     "Tensor",
     TORCH_BOX(&ops::moe)},
    {"select_experts",
     "(Tensor logits, Tensor? bias, int top_k, bool sigmoid, bool renormalize, int groups, int top_groups, float "
     "scale) -> (Tensor, Tensor)",
     TORCH_BOX(&ops::select_experts)},
    {"router_logits",
     "(Tensor x, Tensor norm_weight, float epsilon, float offset, Tensor w, Tensor? bias, Tensor? shared_gate) -> "
     "(Tensor, Tensor)",
     TORCH_BOX(&ops::router_logits)},
};

}  // namespace vllm_rocm
