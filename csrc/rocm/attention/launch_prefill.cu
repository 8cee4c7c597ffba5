// Prefill and decode have a file each, so that they compile in parallel.
#include "attention/kernel.h"

namespace vllm_rocm {

template <class T, class Stored, int Head, int Keys>
struct prefill_attention : AttentionKernelBase<T, Stored, Head, Keys, false> {};

void launch_prepare(const Geometry& geometry, int head, const AttentionArgs& args, const Queue& queue) {
  with_half_type(args.dtype, [&]<class T>(T) {
    with_index<std::size(kHeadWidths)>(index_of(kHeadWidths, width_of(head)), [&](auto width) {
      launch<rope_and_cache<T, kHeadWidths[decltype(width)::value]>>(geometry, args, queue);
    });
  });
}

void launch_prefill(const AttentionLaunch& plan, AttentionArgs args, const Queue& queue) {
  args.prefill_tiles = static_cast<int>(plan.geometry.blocks / args.kv_heads.value);
  launch_listed<prefill_attention, false>(plan, args, queue);
}

}  // namespace vllm_rocm
