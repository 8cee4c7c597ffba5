#include "attention_tile_launch.h"
#include "kernels/attention_loop.h"

namespace vllm_rocm {

void launch_prefill(const AttentionLaunch& plan, AttentionArgs args, const Queue& queue) {
  args.prefill_tiles = static_cast<int>(plan.geometry.blocks / args.kv_heads.value);
  launch_attention_tile<prefill_attention>(plan, args, queue);
}

}  // namespace vllm_rocm
