#include "attention_tile_launch.h"
#include "kernels/attention_loop.h"
#include "kernels/merge_attention.h"
#include "kernels/write_cache.h"

namespace vllm_rocm {

void launch_decode(const AttentionPlan& plan, AttentionArgs args, const Queue& queue) {
  args.short_tiles = Divisor::of(plan.short_tiles), args.slices = plan.decode->geometry.slices;
  args.merge_team_log2 = plan.merge_team_log2;
  launch_attention_tile<decode_attention>(*plan.decode, args, queue);
  if (plan.merge) launch<merge_attention>(*plan.merge, args, queue);
}

void launch_write_cache(const WriteCacheArgs& args, DType dtype, int64_t tokens, bool in_runs, const Queue& queue) {
  with_cache_types(dtype, args.cache_dtype, [&]<class T, class Stored>(T, Stored) {
    if (in_runs) return launch<write_cache<T, Stored, 8>>(plan_write_cache(tokens), args, queue);
    launch<write_cache<T, Stored, 1>>(plan_write_cache(tokens), args, queue);
  });
}

}  // namespace vllm_rocm
