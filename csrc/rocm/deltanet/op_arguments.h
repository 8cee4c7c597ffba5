// The checks of packed sequences and their states, which every op with a recurrent state makes.
#pragma once

#include "deltanet/launch.h"
#include "torch/argument.h"

namespace vllm_rocm::ops {

inline Strided strided(const Argument& tensor, const char* data) {
  return {const_cast<char*>(data),
          {tensor.stride_bytes(0), tensor.stride_bytes(1), tensor.rank() > 2 ? tensor.stride_bytes(2) : 0}};
}

inline void require_like(const Argument& tensor, const Argument& other, std::initializer_list<int64_t> sizes) {
  tensor.require_device_of(other);
  tensor.require_dtype_of(other);
  tensor.require_shape(sizes);
}

// `slots` has been checked, and has a row for each sequence.
inline PackedSequences sequences_with(const Argument& starts, const Argument& slots, const Argument& x,
                                      const Argument& state) {
  starts.require_vector(x, slots.size(0) + 1, {DType::kInt32});
  // A kernel reads a slot before it knows whether there are any.
  return {starts.data<int>(), (slots.numel() ? slots : starts).data<int>(), static_cast<int>(slots.size(0)),
          static_cast<int>(x.size(0)), static_cast<int>(std::min<int64_t>(state.size(0), INT32_MAX))};
}

inline PackedSequences checked_sequences(const Argument& starts, const Argument& slots, const Argument& x,
                                         const Argument& state) {
  slots.require_rank(1, 1);
  slots.require_vector(x, slots.size(0), {DType::kInt32});
  return sequences_with(starts, slots, x, state);
}

}  // namespace vllm_rocm::ops
