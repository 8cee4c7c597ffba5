// The checks and views that the attention ops share.
#pragma once

#include "attention/launch.h"
#include "torch/argument.h"

namespace vllm_rocm::ops {

inline HeadsView heads_view(const Argument& tensor, const char* data) {
  return {const_cast<char*>(data), tensor.stride_bytes(0), tensor.stride_bytes(1)};
}

// A 16-bit cache ignores its scale.
inline CacheView cache_view(const Argument& cache, const char* data, const OptionalArgument& scale) {
  const float* checked_scale = scale ? scale->device_scalar(cache) : nullptr;
  return {const_cast<char*>(data), cache.stride_bytes(0), cache.stride_bytes(1), cache.stride_bytes(2),
          is_fp8(cache.dtype()) ? checked_scale : nullptr};
}

inline int64_t used_stride(const Argument& cache, int dim) { return cache.size(dim) > 1 ? cache.stride(dim) : 0; }

inline int64_t head_size_of(const Argument& cache) {
  return cache.size(3) - (cache.dtype() == DType::kInt8 ? kInt8ScaleBytes : 0);
}

// `tokens` must be [tokens, heads, head size].
inline CacheLayout checked_caches(const Argument& tokens, const Argument& k, const Argument& v, bool rotates = false) {
  tokens.require_rank(3, 3);
  for (const Argument* cache : {&k, &v}) {
    cache->require_device_of(tokens);
    cache->require_rank(4, 4);
    cache->require_adjacent_elements();
  }
  const int64_t scale_bytes = rotates ? k.size(3) - head_size_of(k) : 0;
  if (k.size(3) != tokens.size(2) + scale_bytes || k.size(1) < 1 || k.size(2) < 1) {
    k.reject("has shape ", k.shape(), "; expected [blocks, block size, KV heads, ", tokens.size(2) + scale_bytes, "]");
  }
  v.require_shape({k.size(0), k.size(1), k.size(2), std::min(v.size(3), k.size(3))});
  const int alignment = std::min(k.row_alignment(), v.row_alignment());
  const int64_t max_stride = std::max({used_stride(k, 0), used_stride(k, 1), used_stride(v, 0), used_stride(v, 1)});
  return {k.dtype(), k.size(0), k.size(1), k.size(2), k.size(3) - scale_bytes, v.size(3) - scale_bytes,
          alignment, max_stride};
}

inline void check_angles(const Argument& angles, const Argument& tokens, int64_t most) {
  angles.require_device_of(tokens);
  angles.require_dtype({DType::kF32});
  angles.require_rank(2, 2);
  angles.require_adjacent_elements();
  if (angles.size(0) != tokens.size(0) || angles.size(1) < 2 || angles.size(1) % 2 || angles.size(1) > most) {
    angles.reject("has shape ", angles.shape(), "; expected ", tokens.size(0), " rows of an even size from 2 to ",
                  most);
  }
}

}  // namespace vllm_rocm::ops
