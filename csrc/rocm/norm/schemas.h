// The schemas of this folder's private ops.
#pragma once

#include "norm/op.h"
#include "torch/schema.h"

namespace vllm_rocm {

inline const Op kNormSchemas[] = {
    {"norm",
     "(Tensor input, Tensor? z, Tensor? weight, Tensor(a!)? rstd, float epsilon, float offset, int activation) -> "
     "Tensor",
     TORCH_BOX(&ops::norm)},
    {"add_norm", "(Tensor! input, Tensor! residual, Tensor? weight, float epsilon, float offset) -> ()",
     TORCH_BOX(&ops::add_norm)},
    {"add_branch",
     "(Tensor residual, Tensor branch, Tensor weight, float epsilon, float offset, Tensor? second, Tensor? "
     "first_weight, Tensor? second_weight, Tensor? scale, Tensor? next_weight, float next_epsilon, float next_offset) "
     "-> (Tensor, Tensor)",
     TORCH_BOX(&ops::add_branch)},
};

}  // namespace vllm_rocm
