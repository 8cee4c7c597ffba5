// The prefill and decode kernels, and the way from a plan to one of their instances.
#pragma once

#include "attention/main_loop.h"
#include "platform/launch.h"

namespace vllm_rocm {

template <DType Dtype, CacheKind Kind>
using StoredType = std::tuple_element_t<static_cast<int>(Kind), std::tuple<TypeOf<Dtype>, fp8, int8>>;

template <class T, class Stored, int Head, int Keys, bool Decode>
struct AttentionKernelBase {
  using Args = AttentionArgs;
  static constexpr int kMaxThreads = kAttentionMaxThreads;
  static constexpr bool kUsesMatrix = true;
  template <class G>
  static constexpr bool kRunsOn = std::is_same_v<Stored, int8> ? int8_tile_runs_on(G::kSimd, Head, Decode, Keys)
                                                               : key_tile_runs_on(G::kSimd, Head, Decode, Keys);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    AttentionLoop<G, T, Stored, Head, Keys, Decode>(args).run(block);
  }
};

// Instantiates `Kernel` for decode's rows of kAttentionKernels, or for prefill's, and launches the plan's.
template <template <class, class, int, int> class Kernel, bool Decode>
void launch_listed(const AttentionLaunch& plan, AttentionArgs args, const Queue& queue) {
  args.k_buffers = plan.tile.k_buffers;
  with_index<std::size(kAttentionKernels)>(index_of(kAttentionKernels, plan.kernel), [&](auto row) {
    constexpr AttentionKernel k = kAttentionKernels[decltype(row)::value];
    if constexpr (k.decode == Decode) {
      launch<Kernel<TypeOf<k.dtype>, StoredType<k.dtype, k.cache>, k.head, k.keys>>(plan.geometry, args, queue);
    }
  });
}

}  // namespace vllm_rocm
