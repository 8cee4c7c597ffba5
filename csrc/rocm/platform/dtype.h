// Element types, as bits. Arithmetic on them is in numerics.h.
#pragma once

#include <cstdint>
#include <string_view>

namespace vllm_rocm {

enum class DType { kF16, kBf16, kF32, kE4m3fn, kE4m3fnuz };

struct f16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};
struct e4m3fn {
  uint8_t bits;
};
struct e4m3fnuz {
  uint8_t bits;
};

// Either encoding, where a kernel is told which at run time.
struct fp8 {
  uint8_t bits;
};

constexpr bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBf16; }
constexpr bool is_fp8(DType dtype) { return dtype == DType::kE4m3fn || dtype == DType::kE4m3fnuz; }
constexpr int size_of(DType dtype) { return is_fp8(dtype) ? 1 : is_half(dtype) ? 2 : 4; }

// As the type is spelled in a kernel's name.
constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"f16", "bf16", "float", "e4m3fn", "e4m3fnuz"};
  return kNames[static_cast<int>(dtype)];
}

constexpr std::string_view torch_name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e4m3fnuz"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace vllm_rocm
