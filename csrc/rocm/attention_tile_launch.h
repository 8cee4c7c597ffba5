// Picks the instance of an attention kernel. Prefill and decode compile as two files, so that they build side by side.
#pragma once

#include "paged_attention.h"
#include "platform/launch.h"

namespace vllm_rocm {

// Calls f(T, Stored): the type of Q, and that of the cache.
template <class F>
void with_cache_types(DType dtype, DType cache_dtype, F f) {
  with_half_type(dtype, [&]<class T>(T) { is_fp8(cache_dtype) ? f(T{}, fp8{}) : f(T{}, T{}); });
}

template <template <class, class, int, int> class Kernel>
void launch_attention_tile(const AttentionLaunch& plan, AttentionArgs args, const Queue& queue) {
  args.k_buffers = plan.tile.k_buffers, args.slices = plan.geometry.slices;
  const size_t head = std::find(std::begin(kHeadSizes), std::end(kHeadSizes), args.head) - std::begin(kHeadSizes);
  const size_t keys = std::find(std::begin(kKeyTiles), std::end(kKeyTiles), plan.tile.keys) - std::begin(kKeyTiles);
  with_cache_types(args.dtype, args.cache_dtype, [&]<class T, class Stored>(T, Stored) {
    constexpr size_t kKeyCount = std::size(kKeyTiles);
    with_index<std::size(kHeadSizes) * kKeyCount>(head * kKeyCount + keys, [&](auto i) {
      constexpr size_t kIndex = decltype(i)::value;
      launch<Kernel<T, Stored, kHeadSizes[kIndex / kKeyCount], kKeyTiles[kIndex % kKeyCount]>>(plan.geometry, args,
                                                                                               queue);
    });
  });
}

}  // namespace vllm_rocm
