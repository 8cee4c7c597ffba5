// 16-bit floats in portable code.
#pragma once

#include <bit>
#include <cstdint>

namespace vllm_rocm::sim {

// Without branches, so that loops over it vectorise.
inline float widen_f16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fffu;
  const uint32_t is_special = 0u - (magnitude >= 0x7c00u);
  const uint32_t is_subnormal = 0u - (magnitude < 0x0400u);
  const uint32_t normal = ((magnitude << 13) + (112u << 23)) | (is_special & 0x7f800000u);
  const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24f);
  return std::bit_cast<float>((normal & ~is_subnormal) | (subnormal & is_subnormal) | (bits & 0x8000u) << 16);
}

inline float widen_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t narrow_f16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffu;
  const uint32_t sign = bits >> 16 & 0x8000u;
  if (magnitude > 0x7f800000u) {
    return 0x7e00;
  }
  if (magnitude >= 0x47800000u) {
    return sign | 0x7c00u;
  }
  // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the mantissa.
  if (magnitude < 0x38800000u) {
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) & 0x7ffu);
  }
  return sign | (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
}

inline uint16_t narrow_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

}  // namespace vllm_rocm::sim
