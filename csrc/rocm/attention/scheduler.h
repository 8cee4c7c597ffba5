// Gives an attention workgroup its rows and keys, and says where a row's result goes.
#pragma once

#include "attention/launch.h"
#include "platform/memory.h"
#include "platform/numerics.h"

namespace vllm_rocm {

inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kMinusInfinity = -__builtin_huge_valf();

// The counts come from device memory that the host never checked, so each is clamped to what the tensors hold.
struct Queries {
  int first_token;
  int count;

  DEVICE bool go_to_decode(const AttentionArgs& args) const {
    return count <= static_cast<int>(args.decode_queries.value);
  }

  static DEVICE int start(const AttentionArgs& args, int sequence) {
    return min_of(max_of(args.query_starts[sequence], 0), args.tokens);
  }
  static DEVICE Queries of(const AttentionArgs& args, int sequence) {
    const int first = start(args, sequence);
    return {first, max_of(start(args, sequence + 1) - first, 0)};
  }
  // The last sequence whose `position` is at most `target`. It must not fall from one sequence to the next.
  template <class Position>
  static DEVICE int last_up_to(const AttentionArgs& args, int target, Position position) {
    int sequence = 0;
    for (int end = args.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      if (position(middle) <= target) {
        sequence = middle;
      } else {
        end = middle;
      }
    }
    return sequence;
  }
  static DEVICE Queries of_decoded(const AttentionArgs& args, int sequence) {
    const int count = args.decode_queries.value;
    return args.query_starts ? of(args, sequence) : Queries{sequence * count, count};
  }
};

struct KeyRange {
  int begin;
  int end;
};

// Where the splits of one row are kept for the merge.
struct Partials {
  float* sums;
  float* statistics;

  // Decode numbers its rows by sequence, then query, then head, and prefill by token and then head.
  static DEVICE Partials of(const AttentionArgs& args, uint32_t row) {
    const int slots = partial_slots(args.splits, args.merge_lanes_log2);
    const int64_t at = int64_t{row} * slots;
    const int64_t all = int64_t{args.split_rows} * slots;
    return {args.partials + at * args.value_width, args.partials + all * args.value_width + 2 * at};
  }

  // The splits that a group of merging lanes reads at once are interleaved by eights, so that it reads adjacent bytes.
  static DEVICE uint32_t sum_index(const AttentionArgs& args, uint32_t split, uint32_t dimension) {
    const uint32_t lane = split & ((1 << args.merge_lanes_log2) - 1);
    return (split - lane) * args.value_width + ((dimension & ~7u) << args.merge_lanes_log2) + 8 * lane + dimension % 8;
  }
};

template <int BlockRows, int Keys, bool Decode, bool Masked>
struct AttentionWork {
  static constexpr bool kMasked = Masked;  // By `ListMasks`, whose bits leave out later keys too.

  // Row i is head i % group of query i / group.
  int sequence;
  int kv_head;
  int first_row;
  int rows;
  Queries queries;
  int stored_length;
  int length;
  KeyRange keys;      // This workgroup reads a tile at `begin`, and one every key_stride() up to `end`.
  KeyRange unmasked;  // A tile within it needs no mask.

  // Decode's splits take turns. Without a window, where a split starts then does not depend on the sequence's length.
  static DEVICE int key_stride(const AttentionArgs& args) { return Decode ? Keys * args.splits : Keys; }

  static DEVICE int decoded_sequence(const AttentionArgs& args, Block block) {
    return args.decode_tiles.divide(args.kv_heads.divide(block.index));
  }

  // False when there is nothing to do.
  DEVICE bool locate_rows(const AttentionArgs& args, Block block) {
    const int tile = args.kv_heads.divide(block.index);
    const int group = args.group.value;
    kv_head = block.index - tile * args.kv_heads.value;
    if constexpr (Decode) {
      sequence = decoded_sequence(args, block);
      first_row = (tile - sequence * args.decode_tiles.value) * BlockRows;
      stored_length = load_ahead(args.lengths + sequence);
      queries = Queries::of_decoded(args, sequence);
    } else {
      // Late queries see the most keys, so their tiles go first. A sequence's tiles start at tile_start(sequence).
      const int target = args.prefill_tiles - 1 - tile;
      const auto tile_start = [&](int s) INLINE_LAMBDA { return Queries::start(args, s) * group / BlockRows + s; };
      sequence = Queries::last_up_to(args, target, tile_start);
      first_row = (target - tile_start(sequence)) * BlockRows;
      queries = Queries::of(args, sequence);
      stored_length = args.lengths[sequence];
    }
    rows = queries.count * group;
    return first_row >= 0 && first_row < rows && queries.go_to_decode(args) == Decode;
  }

  DEVICE void locate_keys(const AttentionArgs& args, int split) {
    length = min_of(max_of(stored_length, 0), args.key_capacity);
    const KeyRange first = visible_keys(args, first_row);
    const KeyRange last = visible_keys(args, first_row + BlockRows - 1);
    keys = {first.begin, last.end};
    unmasked = {last.begin, first.end};
    if constexpr (Decode) {
      keys.begin += split * Keys;
    } else if (args.splits > 1) {
      // Prefill's splits have adjacent tiles, so its loop needs no stride.
      const uint32_t tiles = (max_of(keys.end - keys.begin, 0) + Keys - 1u) / Keys;
      const int span = (tiles + args.splits - 1) / args.splits * Keys;
      keys.begin += split * span;
      keys.end = min_of(keys.begin + span, keys.end);
    }
  }

  DEVICE int end_row() const { return min_of(first_row + BlockRows, rows); }

  // The splits that have keys. The first counts even without any.
  DEVICE int busy_splits(const AttentionArgs& args, int split) const {
    const int all_keys = keys.end - (keys.begin - split * Keys);
    return min_of(max_of((all_keys + Keys - 1) / Keys, 1), args.splits);
  }

  // The split whose tile holds a query's own key. This needs no `locate_keys`.
  DEVICE int split_of_new_key(const AttentionArgs& args, int query) const {
    AttentionWork first = *this;
    first.locate_keys(args, 0);
    const uint32_t tile = max_of(first.length - queries.count + query - first.keys.begin, 0) / Keys;
    return tile % args.splits;
  }

  // A row past the last one repeats it, and is not stored.
  DEVICE int query_of(const AttentionArgs& args, int row) const { return args.group.divide(min_of(row, rows - 1)); }
  DEVICE int head_of(const AttentionArgs& args, int row) const {
    return (kv_head - query_of(args, row)) * static_cast<int>(args.group.value) + min_of(row, rows - 1);
  }
  DEVICE char* row_in(const AttentionArgs& args, const HeadsView& heads, int row) const {
    return heads.data + (queries.first_token + query_of(args, row)) * heads.token_stride +
           head_of(args, row) * heads.head_stride;
  }

  DEVICE Partials partials_of(const AttentionArgs& args, int row) const {
    const int query = (Decode ? sequence * args.decode_queries.value : queries.first_token) + query_of(args, row);
    return Partials::of(args, query * args.q_heads.value + head_of(args, row));
  }

  // A row's bits for a tile, from the lowest on.
  DEVICE uint32_t mask_of(const AttentionArgs& args, int row, uint32_t first_key) const {
    static_assert(kMaskBits % Keys == 0);
    const int64_t token = queries.first_token + query_of(args, row);
    return args.list_masks.bits[token * args.list_masks.words + first_key / kMaskBits] >> first_key % kMaskBits;
  }

  DEVICE KeyRange visible_keys(const AttentionArgs& args, int row) const {
    const int after = max_of(length - queries.count + query_of(args, row) + 1, 0);
    return {max_of(after - args.window, 0), args.causal ? after : length};
  }
};

// The factor that turns a row's sums into its output. `row_max` and the sink are in base 2.
DEVICE float output_factor(const AttentionArgs& args, int head, float row_max, float row_sum) {
  if (row_sum == 0.0f) {
    return 0.0f;
  }
  if (args.sinks) {
    const float sink = args.sink_dtype == DType::kF32
                           ? static_cast<const float*>(args.sinks)[head]
                           : widen_half(static_cast<const uint16_t*>(args.sinks)[head], args.sink_dtype);
    row_sum += fast_exp2(sink * kLog2E - row_max);
  }
  return (args.v.scale ? *args.v.scale : 1.0f) / row_sum;
}

// Two adjacent outputs, times the sigmoids of their gates.
DEVICE Float2 gated_pair(const AttentionArgs& args, Float2 values, uint32_t gates) {
  return {times_sigmoid(values.low, widen_half(gates, args.dtype)),
          times_sigmoid(values.high, widen_half(gates >> 16, args.dtype))};
}

}  // namespace vllm_rocm
