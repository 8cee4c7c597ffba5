// What lies between an indexer's projection and its scores: the norm and RoPE of its queries, and its two caches.
//
// A wave takes one head of a token's q, and one more wave the token's key. That one stores the raw key with its angles.
// If the token completes a block, it also stores the block's key: the mean of the raw keys, rounded, normalised, and
// rotated by the first token's angles. It reads this pass's raw keys from the projection, and so never reads what
// another wave writes.
//
// A lane holds whole pairs, so the rotation needs no exchange.
#pragma once

#include "platform/launch.h"
#include "platform/memory.h"
#include "platform/wave.h"
#include "sparse/launch.h"

namespace vllm_rocm {

template <class G, int Width>
class IndexedToken {
  static constexpr int kPairs = Width / 2 / G::kWave;  // Of one head in one lane.
  static constexpr int kBatch = 4;                     // The raw keys that are loaded at once.

 public:
  DEVICE IndexedToken(const IndexerArgs& args, int token) : args_(args), token_(token) {}

  DEVICE void write_query(int head) const {
    const auto head_in = [&](const HeadsView& heads) INLINE_LAMBDA {
      return heads.data + token_ * heads.token_stride + head * heads.head_stride;
    };
    write_prepared(head_in(args_.q_out), read(head_in(args_.q)), read(args_.q_weight), angles_of(token_));
  }

  DEVICE void write_key() const {
    const LanePairs raw = read(raw_key_of(token_));
    const LanePairs angles = angles_of(token_);
    const LanePairs weight = read(args_.k_weight);
    const uint32_t slot = args_.slots[token_];
    const Place place = locate();
    if (slot < args_.cache_slots) {
      char* const row = args_.rows + slot * args_.row_stride;
      write(row, raw, args_.head / 2);
      write(row + 2 * args_.head, angles, args_.rotated_pairs);
    }
    if (lane_index<G>() == 0) {
      args_.sequences_out[token_] = place.sequence;
      args_.positions_out[token_] = place.position;
    }
    const int size = args_.block_size.value;
    const uint32_t block = args_.block_size.divide(place.position + 1) - 1;
    if (block < args_.blocks && place.position + 1 == static_cast<int>(block + 1) * size) {
      IndexedToken(reread_arguments(args_), token_).write_block_key(place, block, weight);
    }
  }

 private:
  // A lane's part of a head, or its cosines and sines, which pair up as the elements that they turn do.
  struct LanePairs {
    float at[kPairs][2];
  };

  // The sequence and the position are -1 for a spare row.
  struct Place {
    int sequence;
    int position;
    int earlier;  // The sequence's tokens before this one in the pass.
  };

  // A slot outside the cache counts as zeros. `key` is then any readable head.
  struct Member {
    const char* key;
    bool is_cached;
    bool exists;
  };

  static DEVICE int index_of_pair(int i) { return lane_index<G>() + i * G::kWave; }

  // A lane past the end repeats the last pair, so that no load waits behind a branch.
  DEVICE int element(int i, int j, int pairs) const {
    const int index = min_of(index_of_pair(i), pairs - 1);
    return index < args_.rotated_pairs ? index + j * args_.rotated_pairs : 2 * index + j;
  }

  template <class F>
  static DEVICE LanePairs pairs_from(F f) {
    LanePairs pairs;
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA { pairs.at[i][j] = f(i, j); });
    return pairs;
  }

  DEVICE LanePairs read(const char* from, int pairs) const {
    return pairs_from([&](int i, int j) INLINE_LAMBDA {
      return widen_half(load<uint16_t>(from + 2 * element(i, j, pairs)), args_.dtype);
    });
  }
  DEVICE LanePairs read(const char* head) const { return read(head, args_.head / 2); }

  DEVICE void write(char* to, const LanePairs& values, int pairs) const {
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA {
      if (index_of_pair(i) < pairs) {
        store(to + 2 * element(i, j, pairs), narrow_half(values.at[i][j], args_.dtype));
      }
    });
  }

  DEVICE LanePairs rounded(const LanePairs& values) const {
    return pairs_from([&](int i, int j)
                          INLINE_LAMBDA { return widen_half(narrow_half(values.at[i][j], args_.dtype), args_.dtype); });
  }

  DEVICE const char* raw_key_of(int token) const { return args_.k + token * args_.k_stride; }

  DEVICE LanePairs angles_of(int token) const {
    const float* angles = args_.angles + token * args_.angles_stride;
    return pairs_from([&](int i, int j) INLINE_LAMBDA { return angles[element(i, j, args_.rotated_pairs)]; });
  }

  DEVICE Place locate() const {
    const auto start_of = [&](int s) INLINE_LAMBDA { return min_of(max_of(args_.starts[s], 0), args_.tokens); };
    int sequence = 0;
    for (int end = args_.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      if (start_of(middle) <= token_) {
        sequence = middle;
      } else {
        end = middle;
      }
    }
    const int first = start_of(sequence);
    const int end = start_of(sequence + 1);
    const int position = min_of(max_of(args_.lengths[sequence], 0), args_.table_width) - (end - token_);
    const bool is_spare = token_ < first || token_ >= end || position < 0;
    return {is_spare ? -1 : sequence, is_spare ? -1 : position, token_ - first};
  }

  // The token so many positions before this one.
  DEVICE Member member(const Place& place, int back) const {
    const uint32_t slot = args_.table.data[place.sequence * args_.table.stride + place.position - back];
    const bool is_new = back <= place.earlier;
    const bool is_cached = !is_new && slot < args_.cache_slots;
    const char* key = is_cached ? args_.rows + slot * args_.row_stride : raw_key_of(is_new ? token_ - back : token_);
    return {key, is_cached, is_new || is_cached};
  }

  DEVICE LanePairs mean_of_block(const Place& place) const {
    LanePairs sum = {};
    NO_UNROLL
    for (int back = args_.block_size.value - 1; back >= 0; back -= kBatch) {
      Member members[kBatch];
      UNROLL
      for (int b = 0; b < kBatch; ++b) {
        members[b] = member(place, max_of(back - b, 0));
      }
      UNROLL
      for (int b = 0; b < kBatch; ++b) {
        const LanePairs key = read(members[b].key);
        const bool counts = members[b].exists && b <= back;
        unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA { sum.at[i][j] += counts ? key.at[i][j] : 0.0f; });
      }
    }
    return pairs_from([&](int i, int j) INLINE_LAMBDA { return sum.at[i][j] / args_.block_size.value; });
  }

  DEVICE void write_block_key(const Place& place, uint32_t block, const LanePairs& weight) const {
    const int size = args_.block_size.value;
    const Member first = member(place, size - 1);
    const LanePairs cached_angles = read(first.is_cached ? first.key + 2 * args_.head : first.key, args_.rotated_pairs);
    // The cache's angles are rounded, and a block's key must not depend on where a pass began.
    const LanePairs new_angles = rounded(angles_of(max_of(token_ - size + 1, 0)));
    const LanePairs mean = rounded(mean_of_block(place));
    LanePairs first_angles;
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA {
      first_angles.at[i][j] = !first.exists ? 0.0f : first.is_cached ? cached_angles.at[i][j] : new_angles.at[i][j];
    });
    char* const out = args_.block_keys + place.sequence * args_.sequence_stride + block * args_.block_stride;
    write_prepared(out, mean, weight, first_angles);
  }

  DEVICE void write_prepared(char* to, const LanePairs& x, const LanePairs& weight, const LanePairs& angles) const {
    float squares = 0.0f;
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA {
      squares += index_of_pair(i) < args_.head / 2 ? x.at[i][j] * x.at[i][j] : 0.0f;
    });
    const float rstd = fast_rsqrt(sum_over_lanes<G>(squares) * args_.inverse_head + args_.epsilon);
    const LanePairs normed = pairs_from(
        [&](int i, int j) INLINE_LAMBDA { return x.at[i][j] * rstd * (weight.at[i][j] + args_.weight_offset); });
    const LanePairs turned = pairs_from([&](int i, int j) INLINE_LAMBDA {
      const float other = j ? normed.at[i][0] : -normed.at[i][1];
      const bool rotates = index_of_pair(i) < args_.rotated_pairs;
      return rotates ? normed.at[i][j] * angles.at[i][0] + other * angles.at[i][1] : normed.at[i][j];
    });
    write(to, turned, args_.head / 2);
  }

  const IndexerArgs& args_;
  const int token_;
};

template <int Width>
struct index_tokens {
  using Args = IndexerArgs;
  static constexpr int kMaxThreads = kIndexerMaxThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const IndexedToken<G, Width> token(args, block.index);
    if (block.split < args.heads) {
      token.write_query(block.split);
    } else {
      token.write_key();
    }
  }
};

}  // namespace vllm_rocm
