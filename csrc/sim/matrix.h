// The matrix instructions.
#pragma once

#include <cstdint>

#include "platform/arch.h"

namespace vllm_rocm::sim {

// D += A B, for a lane that holds N floats of D and so many words of A and of B.
template <Matrix M, int Wave, bool IsF16, int N, int WordsA, int WordsB>
void matrix_instruction(float* d, const uint32_t* a, const uint32_t* b);

}  // namespace vllm_rocm::sim
