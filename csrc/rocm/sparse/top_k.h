// Lists the tokens of a query's best blocks in ascending order, and then those of its unfinished block.
//
// A workgroup has one query. A radix select finds the score of the last block to be chosen, 11 bits at a time: it
// counts the candidates by their next digit, and keeps those of the bin in which the count from the top reaches k. Then
// the blocks above that score are taken, with as many of the lowest blocks at that score as there is room for.
#pragma once

#include "platform/lds_counts.h"
#include "sparse/queries.h"

namespace vllm_rocm {

template <class G>
class RadixSelect {
 public:
  // There must be more blocks than are wanted.
  DEVICE RadixSelect(const float* scores, uint32_t blocks, uint32_t wanted, const Divisor& threads)
      : scores_(scores), range_(blocks, threads), thread_bins_(threads.divide(kRadixBins)), wanted_(wanted) {}

  // A barrier must follow before `chosen` is read.
  DEVICE void write(uint32_t* chosen) {
    NO_UNROLL
    for (uint32_t i = 0; i < thread_bins_; ++i) {
      state().bins[own_bin(i)] = 0;
    }
    block_barrier();
    // The last digit overlaps the one before it by a bit, in which all the candidates agree.
    NO_UNROLL
    for (int shift = 32 - kRadixBits;; shift = max_of(shift - kRadixBits, 0)) {
      count_digits(shift);
      block_barrier();
      find_digit();
      block_barrier();
      known_bits_ |= (kRadixBins - 1u) << shift;
      threshold_ |= uniform(state().digit) * (1u << shift);
      wanted_ = uniform(state().wanted);
      if (shift == 0 || uniform(state().candidates) == static_cast<int>(wanted_)) {
        break;
      }
    }
    collect(chosen);
  }

 private:
  static DEVICE RadixState& state() { return *lds<RadixState>(); }

  // Orders as the scores do. The two zeros are equal, and NaN is above all, as in torch's sort.
  static DEVICE uint32_t key_of(uint32_t score) {
    constexpr uint32_t kSign = 0x80000000u;
    constexpr uint32_t kInfinity = 0x7f800000u;
    const uint32_t magnitude = score & ~kSign;
    return magnitude > kInfinity ? UINT32_MAX : score & kSign ? kSign - magnitude : kSign + magnitude;
  }

  template <class Use>
  DEVICE void for_each_key(Use use) const {
    range_.for_each([&](uint32_t block) INLINE_LAMBDA { return load<uint32_t>(scores_ + block); },
                    [&](uint32_t block, uint32_t score, bool exists) INLINE_LAMBDA {
                      const uint32_t key = key_of(score);
                      const uint32_t known = key & known_bits_;
                      use(block, key, exists & (known > threshold_), exists & (known == threshold_));
                    });
  }

  // The first thread has the highest bins.
  DEVICE uint32_t own_bin(uint32_t i) const { return kRadixBins - 1 - thread_index() * thread_bins_ - i; }

  DEVICE void count_digits(int shift) const {
    for_each_key([&](uint32_t, uint32_t key, bool, bool is_candidate) INLINE_LAMBDA {
      if (is_candidate) {
        count_in_lds(state().bins + (key >> shift) % kRadixBins);
      }
    });
  }

  // This leaves the bins at zero.
  DEVICE void find_digit() const {
    const int lane = lane_index<G>();
    uint32_t own = 0;
    NO_UNROLL
    for (uint32_t i = 0; i < thread_bins_; ++i) {
      own += state().bins[own_bin(i)];
    }
    uint32_t up_to_own = own;
    UNROLL
    for (int distance = 1; distance < G::kWave; distance *= 2) {
      const uint32_t earlier = from_lane<G>(up_to_own, max_of(lane - distance, 0));
      up_to_own += lane >= distance ? earlier : 0;
    }
    if (lane == G::kWave - 1) {
      state().wave_counts[0][wave_index<G>()] = up_to_own;
    }
    block_barrier();

    uint32_t above = total_of_lower_waves<G>(state().wave_counts[0]) + up_to_own - own;
    NO_UNROLL
    for (uint32_t i = 0; i < thread_bins_; ++i) {
      const uint32_t count = state().bins[own_bin(i)];
      state().bins[own_bin(i)] = 0;
      if (above < wanted_ && wanted_ <= above + count) {
        state().digit = own_bin(i);
        state().candidates = count;
        state().wanted = wanted_ - above;
      }
      above += count;
    }
  }

  DEVICE void collect(uint32_t* chosen) const {
    uint32_t higher = 0;
    uint32_t tied = 0;
    for_each_key([&](uint32_t, uint32_t, bool is_higher, bool is_tied) INLINE_LAMBDA {
      higher += is_higher;
      tied += is_tied;
    });
    higher = wave_total<G>(higher);
    tied = wave_total<G>(tied);
    if (lane_index<G>() == 0) {
      state().wave_counts[0][wave_index<G>()] = higher;
      state().wave_counts[1][wave_index<G>()] = tied;
    }
    block_barrier();

    higher = total_of_lower_waves<G>(state().wave_counts[0]);
    tied = total_of_lower_waves<G>(state().wave_counts[1]);
    for_each_key([&](uint32_t block, uint32_t, bool is_higher, bool is_tied) INLINE_LAMBDA {
      const LaneCount higher_lanes = count_lanes<G>(is_higher);
      const LaneCount tied_lanes = count_lanes<G>(is_tied);
      const uint32_t earlier_ties = tied + tied_lanes.below;
      if (is_higher || (is_tied && earlier_ties < wanted_)) {
        chosen[higher + higher_lanes.below + min_of(earlier_ties, wanted_)] = block;
      }
      higher += higher_lanes.total;
      tied += tied_lanes.total;
    });
  }

  const float* scores_;
  const WaveRange<G> range_;
  const uint32_t thread_bins_;
  // A candidate's key has the threshold's known bits. So many of the candidates are still wanted.
  uint32_t wanted_;
  uint32_t known_bits_ = 0;
  uint32_t threshold_ = 0;
};

struct top_tokens {
  using Args = TopArgs;
  static constexpr int kMaxThreads = kListMaxThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const int query = args.first_query + block.index;
    const Seen seen = Seen::by(args.visibility, query);
    const uint32_t blocks = uniform(args.block_size.divide(seen.tokens));
    const uint32_t taken = min_of(blocks, args.chosen_blocks);
    uint32_t* const chosen = lds<uint32_t>() + sizeof(RadixState) / 4;
    if (taken < blocks) {
      const auto* scores = reinterpret_cast<const float*>(args.scores + block.index * args.score_stride);
      RadixSelect<G>(scores, blocks, taken, args.threads).write(chosen);
      block_barrier();
    }

    const uint32_t count = seen.tokens - (blocks - taken) * args.block_size.value;
    const auto position_at = [&](uint32_t entry) INLINE_LAMBDA {
      const uint32_t rank = args.block_size.divide(entry);
      const uint32_t number = taken == blocks ? rank : rank < taken ? chosen[rank] : blocks;
      return min_of(entry + (number - rank) * args.block_size.value, seen.tokens - 1);
    };
    int* const list = args.lists + query * args.list_stride;
    const auto write = [&](uint32_t entry, uint32_t value, bool exists) INLINE_LAMBDA {
      if (exists) {
        list[entry] = entry < count ? static_cast<int>(value) : -1;
      }
    };
    const WaveRange<G> range(args.list_width, args.threads);
    if (args.slot_table.data && count) {
      const int* slots = args.slot_table.data + seen.sequence * args.slot_table.stride;
      range.for_each([&](uint32_t entry) INLINE_LAMBDA { return load<uint32_t>(slots + position_at(entry)); }, write);
    } else {
      range.for_each(position_at, write);
    }
    if (thread_index() == 0) {
      args.counts[query] = count;
    }
  }
};

}  // namespace vllm_rocm
