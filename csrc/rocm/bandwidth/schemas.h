// The schemas of this folder's private ops.
#pragma once

#include "bandwidth/op.h"
#include "torch/schema.h"

namespace vllm_rocm {

inline const Op kBandwidthSchemas[] = {
    {"read_only", "(Tensor data, Tensor! witness, int iterations) -> ()", TORCH_BOX(&ops::read_only)},
};

}  // namespace vllm_rocm
