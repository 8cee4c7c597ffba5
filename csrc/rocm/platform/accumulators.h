// CDNA has a second register file for the sums of matrix instructions, which the vector ALU can't read.
#pragma once

#include "platform/compiler.h"

namespace vllm_rocm {

// Keeps the move of `sum` out of that file behind this point. ROCm 7.2's compiler would make it before a branch that
// is seldom taken.
DEVICE void anchor_accumulator([[maybe_unused]] float& sum) {
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
  asm volatile("" : "+a"(sum));
#endif
}

}  // namespace vllm_rocm
