// Binds the limits and planners of the hyper-connections and the n-gram layer.
#pragma once

#include "hyper/plan.h"
#include "python/binding.h"

namespace vllm_rocm {

inline void bind_hyper(py::module_&) {}

}  // namespace vllm_rocm
