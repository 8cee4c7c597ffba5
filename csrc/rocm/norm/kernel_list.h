// Every norm kernel that is compiled.
#pragma once

#include <array>

#include "platform/kernel_list.h"

namespace vllm_rocm {

enum class NormMode { kPlain, kAdd, kGated };

// How a lane reads its part of a row.
enum class NormLoads {
  kTwoVectors,     // Once, into two 16-byte vectors of registers.
  kFourVectors,    // Once, into four.
  kVectorsTwice,   // For rows too wide for registers.
  kElementsTwice,  // For odd widths and misaligned starts.
};

// The launch bound of every norm kernel, and the largest block that is planned.
inline constexpr int kNormMaxThreads = 512;

// A workgroup of add_branch holds a row in so many 16-byte vectors a lane, and sums over it up to so many times.
inline constexpr int kBranchVectors = 2;
inline constexpr int kBranchSums = 4;

struct NormKernel {
  DType dtype;
  DType weight_dtype;
  NormMode mode;
  NormLoads loads;

  constexpr bool operator==(const NormKernel&) const = default;
  constexpr bool in_registers() const { return loads <= NormLoads::kFourVectors; }

  // The last template argument: the vectors that a lane holds, or else the elements in one of its loads.
  constexpr int count() const {
    const int counts[] = {2, 4, 16 / size_of(dtype), 1};
    return counts[static_cast<int>(loads)];
  }
};

inline constexpr auto kNormKernels = [] {
  constexpr std::pair<DType, DType> kDtypes[] = {{DType::kF16, DType::kF16},
                                                 {DType::kF16, DType::kF32},
                                                 {DType::kBf16, DType::kBf16},
                                                 {DType::kBf16, DType::kF32},
                                                 {DType::kF32, DType::kF32}};
  std::array<NormKernel, std::size(kDtypes) * 3 * 4> list{};
  size_t count = 0;
  for (const auto& [dtype, weight_dtype] : kDtypes) {
    for (const NormMode mode : {NormMode::kPlain, NormMode::kAdd, NormMode::kGated}) {
      for (const NormLoads loads :
           {NormLoads::kTwoVectors, NormLoads::kFourVectors, NormLoads::kVectorsTwice, NormLoads::kElementsTwice}) {
        list[count++] = {dtype, weight_dtype, mode, loads};
      }
    }
  }
  return list;
}();

}  // namespace vllm_rocm
