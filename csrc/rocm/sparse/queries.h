// What the kernels share: the tokens that a query sees, their pages, and how a workgroup's waves divide a row.
#pragma once

#include "moe/pairs.h"
#include "sparse/launch.h"

namespace vllm_rocm {

struct Seen {
  uint32_t sequence;
  uint32_t tokens;  // If there are any, the sequence exists.

  static DEVICE Seen by(const Visibility& visibility, int query) {
    const uint32_t sequence = visibility.sequences ? visibility.sequences[query] : 0;
    const int64_t position = visibility.positions_are_64_bit ? static_cast<const int64_t*>(visibility.positions)[query]
                                                             : static_cast<const int*>(visibility.positions)[query];
    if (sequence >= visibility.sequence_count || position < 0) {
      return {0, 0};
    }
    const int length = visibility.lengths ? max_of(visibility.lengths[sequence], 0) : visibility.most_tokens;
    const int most = min_of(length, visibility.most_tokens);
    return {sequence, static_cast<uint32_t>(position < most ? position + visibility.own_token : most)};
  }
};

struct PagedRow {
  uint32_t page;  // Unsigned, so that a negative entry of the table is outside the cache too.
  uint32_t offset;

  // The row must be within the table. Without one, any word of `readable` takes its place, so that there is no branch
  // for the load to wait behind.
  static DEVICE PagedRow of(const Pages& pages, uint32_t sequence, uint32_t row, const void* readable) {
    const uint32_t number = pages.size.divide(row);
    const int* entry = pages.table.data + sequence * pages.table.stride + number;
    const uint32_t listed = load<uint32_t>(pages.table.data ? entry : readable);
    return {pages.table.data ? listed : sequence, row - number * pages.size.value};
  }
};

// Each wave has adjacent entries, and a lower wave has lower ones.
template <class G>
struct WaveRange {
  uint32_t first;
  uint32_t end;

  DEVICE WaveRange(uint32_t entries, const Divisor& threads) {
    const uint32_t length = threads.divide(entries + threads.value - 1) * G::kWave;
    first = wave_index<G>() * length;
    end = min_of(first + length, entries);
  }

  // Calls use(entry, read(entry), whether it is in the range) in order, in all lanes at once.
  template <class Read, class Use>
  DEVICE void for_each(Read read, Use use) const {
    sweep<G, kListBatch>(
        first, end, [&](uint32_t entry) INLINE_LAMBDA { return read(min_of(entry, end - 1)); },
        [&](uint32_t entry, uint32_t value) INLINE_LAMBDA { use(entry, value, entry < end); });
  }
};

// It must be at most kMaxRanked.
template <class G>
DEVICE uint32_t wave_total(uint32_t count) {
  return static_cast<uint32_t>(sum_over_lanes<G>(static_cast<float>(count)));
}

// The sum of the counts that the waves before this one left in LDS.
template <class G>
DEVICE uint32_t total_of_lower_waves(const uint32_t* wave_counts) {
  return wave_total<G>(lane_index<G>() < wave_index<G>() ? wave_counts[lane_index<G>()] : 0);
}

}  // namespace vllm_rocm
