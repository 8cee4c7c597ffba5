// The plans of the hyper-connections and the n-gram layer.
#pragma once

#include "platform/kernel_list.h"

namespace vllm_rocm {

inline std::vector<KernelDemand> hyper_demands(const Arch&) { return {}; }

}  // namespace vllm_rocm
