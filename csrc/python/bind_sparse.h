// Binds the limits and planners of the indexers and of attention over a list.
#pragma once

#include "python/binding.h"
#include "sparse/plan.h"

namespace vllm_rocm {

inline void bind_sparse(py::module_&) {}

}  // namespace vllm_rocm
