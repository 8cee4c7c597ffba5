// A head in an int8 cache is its codes, and then four bf16 scales. Each scale is the largest magnitude among its
// elements over 127, so nothing is calibrated.
//
// Vector v of eight elements has scale v % 4. A thread that copies a tile then needs one scale for each row. The large
// channels of a key are those that RoPE turns slowest, at the end of each half of the head, and so share a scale.
//
// A block is one token. Decode is bound by its instructions here, and finding a token in its block takes a seventh.
#pragma once

#include "attention/kernel_list.h"
#include "platform/codes.h"

namespace vllm_rocm {

constexpr uint32_t int8_scale_index(uint32_t vector) { return vector % kInt8Scales; }

// A NaN makes its scale infinite, so that it is not lost.
DEVICE float int8_magnitude(float value) { return value == value ? maximum(value, -value) : __builtin_huge_valf(); }

// The scale of elements up to this magnitude. It is rounded up, unless 127 times it could leave fp16's range.
DEVICE bf16 int8_scale(float largest) {
  const uint32_t bits = bit_cast<uint32_t>(largest * (1.0f / 127));
  return {static_cast<uint16_t>((bits + (largest > 6e4f ? 0 : 0xffff)) >> 16)};
}

DEVICE uint8_t int8_code(float value, bf16 scale) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.
  const float steps = value / maximum(widen(scale), 0x1p-120f);
  return static_cast<uint8_t>(bit_cast<uint32_t>(min_of(maximum(steps, -127.0f), 127.0f) + kRounder));
}

// Four codes times their scale, each rounded once.
template <class T>
DEVICE Words<2> widen_int8(uint32_t word, float scale) {
  // As the second byte of this float, a code's excess over -128 adds itself. That is cheaper than a conversion.
  constexpr float kBase = 0x1p15f;
  const uint32_t excess = word ^ 0x80808080u;
  const float offset = -(kBase + 128) * scale;
  const auto value = [&](uint32_t byte) INLINE_LAMBDA {
    return fused_multiply_add(bit_cast<float>(as_second_byte(bit_cast<uint32_t>(kBase), excess, byte)), scale, offset);
  };
  return {{narrow_pair<T>(value(0), value(1)), narrow_pair<T>(value(2), value(3))}};
}

}  // namespace vllm_rocm
