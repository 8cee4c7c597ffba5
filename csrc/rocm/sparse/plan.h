// The plans of the indexers and of attention over a list.
#pragma once

#include "platform/kernel_list.h"

namespace vllm_rocm {

inline std::vector<KernelDemand> sparse_demands(const Arch&) { return {}; }

}  // namespace vllm_rocm
