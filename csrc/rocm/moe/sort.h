// Sorts the pairs by expert, in one launch and with no atomics.
//
// A workgroup has one expert, and each of its waves a range of the pairs. The waves count the pairs of lower experts
// and of this one. That tells each wave where its own belong, and it writes them in a second pass.
#pragma once

#include "moe/pairs.h"

namespace vllm_rocm {

struct sort_pairs {
  using Args = SortArgs;
  static constexpr int kMaxThreads = kSortThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    constexpr int kWaves = kSortThreads / G::kWave;
    constexpr int kBatch = 4;
    const uint32_t own = block.index;
    const int wave = wave_index<G>();
    // A wave's range is whole batches, so that it reads none of its neighbour's.
    const uint32_t length = ((args.pairs.count - 1) / (kSortThreads * kBatch) + 1) * (G::kWave * kBatch);
    const uint32_t first = wave * length;
    const uint32_t end = min_of(first + length, args.pairs.count);
    const auto read = [&](uint32_t pair) INLINE_LAMBDA { return expert_of(args.pairs, pair); };

    Counts counts{};
    sweep<G, kBatch>(first, end, read, [&](uint32_t, uint32_t expert) INLINE_LAMBDA {
      counts.lower += count_lanes<G>(expert < own).total;
      counts.own += count_lanes<G>(expert == own).total;
    });
    if (lane_index<G>() == 0) {
      lds<Counts>()[wave] = counts;
    }
    block_barrier();

    uint32_t place = 0;
    UNROLL
    for (int other = 0; other < kWaves; ++other) {
      place += lds<Counts>()[other].lower + (other < wave ? lds<Counts>()[other].own : 0);
    }
    if (thread_index() == 0) {
      args.sorted.starts[own] = place;
    }
    if (thread_index() == kSortThreads - 1 && own == args.pairs.experts - 1) {
      args.sorted.starts[own + 1] = place + counts.own;
    }
    sweep<G, kBatch>(first, counts.own ? end : first, read, [&](uint32_t pair, uint32_t expert) INLINE_LAMBDA {
      const LaneCount found = count_lanes<G>(expert == own);
      if (expert == own) {
        args.sorted.order[place + found.below] = pair;
      }
      place += found.total;
    });
  }

 private:
  struct Counts {
    uint32_t lower;
    uint32_t own;
  };
};

}  // namespace vllm_rocm
