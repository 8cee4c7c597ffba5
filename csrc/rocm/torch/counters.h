// The check of the counters that a caller lends to an op. platform/handoff.h says what they are for.
#pragma once

#include "torch/argument.h"

namespace vllm_rocm {

// Returns how many there are. The host can't check that they are zero.
inline int64_t checked_counters(const OptionalArgument& counters, const Argument& on_device_of) {
  if (!counters) {
    return 0;
  }
  counters->require_rank(1, 1);
  counters->require_vector(on_device_of, counters->size(0), {DType::kInt32});
  return counters->size(0);
}

}  // namespace vllm_rocm
