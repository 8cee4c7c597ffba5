// Prefill under a mask for each token. It has kernels of its own, so that plain prefill keeps its registers.
#include "attention/kernel.h"
#include "attention/list_masks.h"

namespace vllm_rocm {

template <class T, class Stored>
struct masked_prefill {
  using Args = AttentionArgs;
  static constexpr int kMaxThreads = kAttentionMaxThreads;
  static constexpr bool kUsesMatrix = true;
  template <class G>
  static constexpr bool kRunsOn = G::kSimd.has_matrix();

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    constexpr int kKeys = attention_shape(G::kSimd, kMaskedHead, false).keys;
    AttentionLoop<G, T, Stored, kMaskedHead, kKeys, false, true>(args).run(block);
  }
};

void launch_masked_prefill(const Geometry& masks, const AttentionLaunch& plan, AttentionArgs args, const Queue& queue) {
  launch<mask_lists>(masks, args, queue);
  args.prefill_tiles = static_cast<int>(plan.geometry.blocks / args.kv_heads.value);
  args.k_buffers = plan.tile.k_buffers;
  with_half_type(args.dtype, [&]<class T>(T) {
    if (plan.kernel.cache == CacheKind::kInt8) {
      launch<masked_prefill<T, int8>>(plan.geometry, args, queue);
    } else {
      launch<masked_prefill<T, T>>(plan.geometry, args, queue);
    }
  });
}

}  // namespace vllm_rocm
