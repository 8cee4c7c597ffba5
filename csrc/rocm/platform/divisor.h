// Divides numbers up to 2^30 by a multiplication.
#pragma once

#include "platform/geometry.h"

namespace vllm_rocm {

struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;

  static constexpr Divisor of(int64_t value) {
    if (value == 0) {
      return {};
    }
    const int shift = 30 + ceil_log2(value);
    return {static_cast<uint32_t>(value), static_cast<uint32_t>(ceil_div(int64_t{1} << shift, value)),
            static_cast<uint32_t>(shift)};
  }
  constexpr uint32_t divide(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * multiplier >> shift);
  }
};

}  // namespace vllm_rocm
