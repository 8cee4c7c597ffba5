#include "platform/launch.h"
#include "sparse/indexer.h"
#include "sparse/list_slots.h"
#include "sparse/scores.h"
#include "sparse/top_k.h"

namespace vllm_rocm {

void launch_indexer(const Geometry& geometry, const IndexerArgs& args, const Queue& queue) {
  launch<index_tokens>(geometry, args, queue);
}

void launch_scores(const Geometry& geometry, DType dtype, ScoreArgs args, const Queue& queue) {
  args.splits = geometry.splits;
  with_half_type(dtype, [&]<class T>(T) { launch<score_blocks<T>>(geometry, args, queue); });
}

void launch_top(const Geometry& geometry, TopArgs args, const Queue& queue) {
  args.threads = Divisor::of(geometry.threads);
  launch<top_tokens>(geometry, args, queue);
}

void launch_list_slots(const Geometry& geometry, ListSlotsArgs args, const Queue& queue) {
  args.threads = Divisor::of(geometry.threads);
  launch<list_slots>(geometry, args, queue);
}

}  // namespace vllm_rocm
