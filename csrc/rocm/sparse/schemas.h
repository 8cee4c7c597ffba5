// The schemas of this folder's private ops.
#pragma once

#include <span>

#include "torch/schema.h"

namespace vllm_rocm {

inline const std::span<const Op> kSparseSchemas;

}  // namespace vllm_rocm
