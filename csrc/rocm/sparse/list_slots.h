// Turns a query's list of positions into a block table for attention, whose blocks are then single tokens.
//
// A workgroup has one query. Its waves count their entries that name a token in the cache. That tells each wave where
// its own belong, and it writes them in a second pass, so the table keeps the list's order and has no gaps.
#pragma once

#include "sparse/queries.h"

namespace vllm_rocm {

struct list_slots {
  using Args = ListSlotsArgs;
  static constexpr int kMaxThreads = kListMaxThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    constexpr uint32_t kNoSlot = UINT32_MAX;
    const uint32_t query = block.index;
    const uint32_t sequence = args.sequences ? args.sequences[query] : args.sequence_queries.divide(query);
    const int* const indices = args.indices.data + query * args.indices.stride;
    const auto slot_at = [&](uint32_t entry) INLINE_LAMBDA {
      const uint32_t position = indices[entry];
      const PagedRow row = PagedRow::of(args.pages, sequence, min_of(position, args.capacity - 1), indices);
      const bool exists = (position < args.capacity) & (row.page < args.pages.count);
      return exists ? row.page * args.page_step + row.offset * args.token_step : kNoSlot;
    };
    const WaveRange<G> range(sequence < args.sequence_count && args.capacity ? args.width : 0, args.threads);

    uint32_t count = 0;
    range.for_each(slot_at,
                   [&](uint32_t, uint32_t slot, bool exists) INLINE_LAMBDA { count += exists & (slot != kNoSlot); });
    count = wave_total<G>(count);
    if (lane_index<G>() == 0) {
      lds<uint32_t>()[wave_index<G>()] = count;
    }
    block_barrier();

    uint32_t place = total_of_lower_waves<G>(lds<uint32_t>());
    int* const slots = args.slots + int64_t{query} * args.width;
    range.for_each(slot_at, [&](uint32_t, uint32_t slot, bool exists) INLINE_LAMBDA {
      const bool is_kept = exists & (slot != kNoSlot);
      const LaneCount kept = count_lanes<G>(is_kept);
      if (is_kept) {
        slots[place + kept.below] = slot;
      }
      place += kept.total;
    });
    if (thread_index() == static_cast<int>(args.threads.value) - 1) {
      args.counts[query] = place;
      args.starts[query + 1] = query + 1;
    }
    if (thread_index() == 0 && query == 0) {
      args.starts[0] = 0;
    }
  }
};

}  // namespace vllm_rocm
