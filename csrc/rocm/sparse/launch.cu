#include "platform/launch.h"
#include "sparse/indexer.h"
#include "sparse/list_slots.h"
#include "sparse/scores.h"
#include "sparse/top_k.h"

namespace vllm_rocm {

namespace {

// Calls f with the width that holds the head, as a compile-time constant.
template <class F>
void with_index_width(int64_t head, const F& f) {
  with_index<std::size(kIndexWidths)>(index_of(kIndexWidths, index_width(head)), [&](auto row) {
    f(std::integral_constant<int, kIndexWidths[decltype(row)::value]>());
  });
}

}  // namespace

void launch_indexer(const Geometry& geometry, const IndexerArgs& args, const Queue& queue) {
  with_index_width(args.layout.head,
                   [&](auto width) { launch<index_tokens<decltype(width)::value>>(geometry, args, queue); });
}

void launch_scores(const Geometry& geometry, DType dtype, ScoreArgs args, const Queue& queue) {
  args.splits = geometry.splits;
  with_half_type(dtype, [&]<class T>(T) {
    with_index_width(8 * (args.last_vector + 1),
                     [&](auto width) { launch<score_blocks<T, decltype(width)::value>>(geometry, args, queue); });
  });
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
