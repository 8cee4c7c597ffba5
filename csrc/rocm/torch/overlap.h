// Whether tensors share memory. The answer is exact, because views that interleave in one buffer, such as q and k, are
// everyday input. It needs no memory in proportion to the tensors, and no torch, so Python asks the same code.
#pragma once

#include <cstdint>
#include <span>

namespace vllm_rocm {

struct TensorLayout {
  int64_t address;
  int64_t element_bytes;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;  // In elements.
};

bool overlap(const TensorLayout& a, const TensorLayout& b);
bool overlaps_itself(const TensorLayout& tensor);

// Whether each index gives the same bytes in both.
bool same_elements(const TensorLayout& a, const TensorLayout& b);

}  // namespace vllm_rocm
