// Whether tensors share memory. Exact, since views that interleave in one buffer, such as q and k, are everyday input.
#pragma once

#include "ops/argument.h"

namespace vllm_rocm {

void require_no_self_overlap(const Argument& output);
void require_disjoint(const Argument& output, const Argument& other);
void require_disjoint_or_same(const Argument& output, const Argument& other);

}  // namespace vllm_rocm
