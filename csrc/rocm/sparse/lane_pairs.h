// A head in the lanes of one wave, and its norm and RoPE. A lane holds whole pairs, so the rotation needs no exchange.
#pragma once

#include "platform/memory.h"
#include "platform/wave.h"
#include "sparse/launch.h"

namespace vllm_rocm {

// One raw key of a block. One that does not exist counts as zeros, and `key` is then any readable head.
struct BlockMember {
  const char* key;
  bool is_cached;
  bool exists;
};

template <class G, int Width>
class LaneHead {
  static constexpr int kBatch = 4;  // The raw keys that are loaded at once.

 public:
  static constexpr int kPairs = Width / 2 / G::kWave;  // In one lane.

  // A lane's part of a head, or its cosines and sines, which pair up as the elements that they turn do.
  struct Pairs {
    float at[kPairs][2];
  };

  DEVICE explicit LaneHead(const PairLayout& layout) : layout_(layout) {}

  // A lane past the end repeats the last pair, so that no load waits behind a branch.
  DEVICE int element(int i, int j, int pairs) const {
    const int index = min_of(index_of_pair(i), pairs - 1);
    return index < layout_.rotated_pairs ? index + j * layout_.rotated_pairs : 2 * index + j;
  }

  template <class F>
  static DEVICE Pairs pairs_from(F f) {
    Pairs pairs;
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA { pairs.at[i][j] = f(i, j); });
    return pairs;
  }

  DEVICE Pairs read(const char* from, int pairs) const {
    return pairs_from([&](int i, int j) INLINE_LAMBDA {
      return widen_half(load<uint16_t>(from + 2 * element(i, j, pairs)), layout_.dtype);
    });
  }
  DEVICE Pairs read(const char* head) const { return read(head, layout_.head / 2); }

  DEVICE void write(char* to, const Pairs& values, int pairs) const {
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA {
      if (index_of_pair(i) < pairs) {
        store(to + 2 * element(i, j, pairs), narrow_half(values.at[i][j], layout_.dtype));
      }
    });
  }
  DEVICE void write(char* head, const Pairs& values) const { write(head, values, layout_.head / 2); }

  DEVICE Pairs rounded(const Pairs& values) const {
    const DType dtype = layout_.dtype;
    return pairs_from([&](int i, int j)
                          INLINE_LAMBDA { return widen_half(narrow_half(values.at[i][j], dtype), dtype); });
  }

  // `member` gives the key so many places before the block's last.
  template <class F>
  DEVICE Pairs mean_of(int block_size, F member) const {
    Pairs sum = {};
    NO_UNROLL
    for (int back = block_size - 1; back >= 0; back -= kBatch) {
      BlockMember members[kBatch];
      UNROLL
      for (int b = 0; b < kBatch; ++b) {
        members[b] = member(max_of(back - b, 0));
      }
      UNROLL
      for (int b = 0; b < kBatch; ++b) {
        const Pairs key = read(members[b].key);
        const bool counts = members[b].exists && b <= back;
        unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA { sum.at[i][j] += counts ? key.at[i][j] : 0.0f; });
      }
    }
    return pairs_from([&](int i, int j) INLINE_LAMBDA { return sum.at[i][j] / block_size; });
  }

  DEVICE void write_prepared(char* to, const Pairs& x, const Pairs& weight, const Pairs& angles) const {
    float squares = 0.0f;
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA {
      squares += index_of_pair(i) < layout_.head / 2 ? x.at[i][j] * x.at[i][j] : 0.0f;
    });
    const float rstd = fast_rsqrt(sum_over_lanes<G>(squares) * layout_.inverse_head + layout_.epsilon);
    const Pairs normed = pairs_from(
        [&](int i, int j) INLINE_LAMBDA { return x.at[i][j] * rstd * (weight.at[i][j] + layout_.weight_offset); });
    const Pairs turned = pairs_from([&](int i, int j) INLINE_LAMBDA {
      const float other = j ? normed.at[i][0] : -normed.at[i][1];
      const bool rotates = index_of_pair(i) < layout_.rotated_pairs;
      return rotates ? normed.at[i][j] * angles.at[i][0] + other * angles.at[i][1] : normed.at[i][j];
    });
    write(to, turned);
  }

 private:
  static DEVICE int index_of_pair(int i) { return lane_index<G>() + i * G::kWave; }

  const PairLayout& layout_;
};

}  // namespace vllm_rocm
