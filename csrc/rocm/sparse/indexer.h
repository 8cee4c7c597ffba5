// What lies between an indexer's projection and its scores: the norm and RoPE of its queries, and its two caches.
//
// A wave takes one head of a token's q, and one more wave the token's key. That one stores the raw key with its angles.
// If the token completes a block, it also stores the block's key: the mean of the raw keys, rounded, normalised, and
// rotated by the first token's angles. It reads this pass's raw keys from the projection, and so never reads what
// another wave writes.
#pragma once

#include "platform/launch.h"
#include "sparse/lane_pairs.h"

namespace vllm_rocm {

template <class G, int Width>
class IndexedToken {
  using Head = LaneHead<G, Width>;
  using LanePairs = typename Head::Pairs;

 public:
  DEVICE IndexedToken(const IndexerArgs& args, int token) : args_(args), head_(args.layout), token_(token) {}

  DEVICE void write_query(int head) const {
    const auto head_in = [&](const HeadsView& heads) INLINE_LAMBDA {
      return heads.data + token_ * heads.token_stride + head * heads.head_stride;
    };
    head_.write_prepared(head_in(args_.q_out), head_.read(head_in(args_.q)), head_.read(args_.q_weight),
                         angles_of(token_));
  }

  DEVICE void write_key() const {
    const LanePairs raw = head_.read(raw_key_of(token_));
    const LanePairs angles = angles_of(token_);
    const LanePairs weight = head_.read(args_.k_weight);
    const uint32_t slot = args_.slots[token_];
    const Place place = locate();
    if (slot < args_.cache_slots) {
      char* const row = args_.rows + slot * args_.row_stride;
      head_.write(row, raw);
      head_.write(row + 2 * args_.layout.head, angles, args_.layout.rotated_pairs);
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
  // The sequence and the position are -1 for a spare row.
  struct Place {
    int sequence;
    int position;
    int earlier;  // The sequence's tokens before this one in the pass.
  };

  DEVICE const char* raw_key_of(int token) const { return args_.k + token * args_.k_stride; }

  DEVICE LanePairs angles_of(int token) const {
    const float* angles = args_.angles + token * args_.angles_stride;
    return Head::pairs_from([&](int i, int j)
                                INLINE_LAMBDA { return angles[head_.element(i, j, args_.layout.rotated_pairs)]; });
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

  // The token so many positions before this one. A slot outside the cache counts as zeros.
  DEVICE BlockMember member(const Place& place, int back) const {
    const uint32_t slot = args_.table.data[place.sequence * args_.table.stride + place.position - back];
    const bool is_new = back <= place.earlier;
    const bool is_cached = !is_new && slot < args_.cache_slots;
    const char* key = is_cached ? args_.rows + slot * args_.row_stride : raw_key_of(is_new ? token_ - back : token_);
    return {key, is_cached, is_new || is_cached};
  }

  DEVICE void write_block_key(const Place& place, uint32_t block, const LanePairs& weight) const {
    const int size = args_.block_size.value;
    const BlockMember first = member(place, size - 1);
    const LanePairs cached_angles =
        head_.read(first.is_cached ? first.key + 2 * args_.layout.head : first.key, args_.layout.rotated_pairs);
    // The cache's angles are rounded, and a block's key must not depend on where a pass began.
    const LanePairs new_angles = head_.rounded(angles_of(max_of(token_ - size + 1, 0)));
    const LanePairs mean =
        head_.rounded(head_.mean_of(size, [&](int back) INLINE_LAMBDA { return member(place, back); }));
    LanePairs first_angles;
    unrolled<Head::kPairs, 2>([&](int i, int j) INLINE_LAMBDA {
      first_angles.at[i][j] = !first.exists ? 0.0f : first.is_cached ? cached_angles.at[i][j] : new_angles.at[i][j];
    });
    char* const out = args_.block_keys + place.sequence * args_.sequence_stride + block * args_.block_stride;
    head_.write_prepared(out, mean, weight, first_angles);
  }

  const IndexerArgs& args_;
  const Head head_;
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
