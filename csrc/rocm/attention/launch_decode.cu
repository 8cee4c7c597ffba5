#include "attention/kernel.h"
#include "attention/latent_rope.h"
#include "attention/merge.h"
#include "attention/write_cache.h"

namespace vllm_rocm {

template <class T, class Stored, int Head, int Keys>
struct decode_attention : AttentionKernelBase<T, Stored, Head, Keys, true> {};

void launch_decode(const AttentionLaunch& plan, const AttentionArgs& args, const Queue& queue) {
  launch_listed<decode_attention, true>(plan, args, queue);
}

void launch_merge(const Geometry& geometry, const AttentionArgs& args, const Queue& queue) {
  launch<merge_attention>(geometry, args, queue);
}

void launch_write_cache(const WriteCachePlan& plan, const WriteCacheArgs& args, const Queue& queue) {
  with_index<std::size(kWriteCacheKernels)>(index_of(kWriteCacheKernels, plan.kernel), [&](auto row) {
    constexpr WriteCacheKernel k = kWriteCacheKernels[decltype(row)::value];
    launch<write_cache<TypeOf<k.dtype>, StoredType<k.dtype, k.cache>, k.elements>>(plan.geometry, args, queue);
  });
}

void launch_latent_rope(const Geometry& geometry, const LatentRopeArgs& args, const Queue& queue) {
  launch<latent_rope_and_cache>(geometry, args, queue);
}

}  // namespace vllm_rocm
