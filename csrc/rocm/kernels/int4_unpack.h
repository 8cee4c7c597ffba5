// From int4 words to 16-bit operands. Elements 2i and 2i + 1 lie at bit 4i of a word's two halves, so OR-ing in an
// exponent makes each pair two floats that are exactly a constant plus the nibble.
#pragma once

#include "platform/memory.h"
#include "platform/packed.h"
#include "skinny_gemms.h"

namespace vllm_rocm {

// One group of one row, as loaded.
struct Int4Group {
  uint32_t scale;  // 16 bits.
  uint32_t zeros;
};

// Where one row's groups are.
class Int4Row {
 public:
  Int4Row() = default;
  DEVICE Int4Row(const Int4Groups& groups, uint32_t row, bool settle)
      : scales_(settled(groups.scales.data + row * groups.scales.stride, settle)),
        zeros_(settled(groups.zeros.data + row / 8 * groups.zeros.stride, settle)),
        zero_shift_(row % 8 * 4) {}

  // Without zero points the host aims `zeros` at the weight and the word is ignored, which spares the loop a branch.
  DEVICE Int4Group fetch(uint32_t group) const {
    return {load<uint16_t>(scales_ + size_t{group} * 2), load<uint32_t>(zeros_ + size_t{group} * 4)};
  }

  DEVICE uint32_t zero(const Int4Groups& groups, const Int4Group& group) const {
    return (group.zeros >> zero_shift_ & (groups.has_zeros ? 15 : 0)) | (groups.has_zeros ? 0 : 8);
  }

 private:
  const char *scales_, *zeros_;
  int zero_shift_;
};

template <class T>
struct Int4Unpacker;

// fp16 subtracts the constant and the zero point in pairs, which leaves q - zero.
template <>
struct Int4Unpacker<f16> {
  static constexpr bool kLeavesOffset = false;
  static constexpr uint32_t k1024 = 0x64006400u, k64 = 0x54005400u;  // Where bit 0, and bit 4, is worth 1.

  uint32_t zero;

  DEVICE Bytes16 operator()(uint32_t word) const {
    const uint32_t low = k1024 + zero * 0x00010001u, high = k64 + zero * 0x00100010u;
    return {{subtract_f16_pairs(mask_and_fill<0x000f000fu, k1024>(word), low),
             subtract_f16_pairs(mask_and_fill<0x00f000f0u, k64>(word), high),
             subtract_f16_pairs(mask_and_fill<0x000f000fu, k1024>(word >> 8), low),
             subtract_f16_pairs(mask_and_fill<0x00f000f0u, k64>(word >> 8), high)}};
  }
  DEVICE float corrected(float products, float) const { return products; }
};

// AMD has no bf16 subtraction, so this leaves 128 + q, and (128 + zero) * sum(x) comes off the fp32 sum instead.
template <>
struct Int4Unpacker<bf16> {
  static constexpr bool kLeavesOffset = true;
  static constexpr uint32_t k128 = 0x43004300u;

  uint32_t zero;

  DEVICE Bytes16 operator()(uint32_t word) const {
    return {{mask_and_fill<0x000f000fu, k128>(word), mask_and_fill<0x000f000fu, k128>(word >> 4),
             mask_and_fill<0x000f000fu, k128>(word >> 8), mask_and_fill<0x000f000fu, k128>(word >> 12)}};
  }
  DEVICE float corrected(float products, float x_sum) const {
    return fused_multiply_add(-bit_cast<float>(0x43000000u + (zero << 16)), x_sum, products);
  }
};

inline constexpr uint32_t kBf16Ones = 0x3f803f80u;

// A load narrower than 16 bytes shares its cache line with the next ones, so only a full one streams.
template <int N, bool WholeLines>
DEVICE Words<N> load_int4(const char* from) {
  if constexpr (N == 4) {
    return load_streaming<WholeLines>(from);
  } else {
    return load<Words<N>>(from);
  }
}

}  // namespace vllm_rocm
