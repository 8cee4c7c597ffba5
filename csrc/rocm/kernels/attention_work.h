// Which rows and keys an attention workgroup takes, and how a row ends.
#pragma once

#include "paged_attention.h"
#include "platform/memory.h"
#include "platform/numerics.h"

namespace vllm_rocm {

inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kMinusInfinity = -__builtin_huge_valf();

// The counts come from device memory that the host never checked, so each is clamped to what the tensors hold.
struct Queries {
  int first_token, count;

  DEVICE bool are_short(const AttentionArgs& args) const { return count <= static_cast<int>(args.short_queries.value); }

  static DEVICE int start(const AttentionArgs& args, int sequence) {
    return smaller(larger(args.query_starts[sequence], 0), args.tokens);
  }
  static DEVICE Queries of(const AttentionArgs& args, int sequence) {
    const int first = start(args, sequence);
    return {first, larger(start(args, sequence + 1) - first, 0)};
  }
};

struct KeyRange {
  int begin, end;
};

template <int BlockRows, int Keys, bool Decode>
struct AttentionWork {
  int sequence, kv_head, first_row, rows;  // Row i is head i % group of query i / group.
  Queries queries;
  int length;
  KeyRange keys;         // That this workgroup reads.
  KeyRange seen_by_all;  // A tile within it needs no mask.

  // False when there is nothing to do.
  DEVICE bool locate(const AttentionArgs& args, Block block) {
    const int tile = args.kv_heads.into(block.index), group = args.group.value;
    kv_head = block.index - tile * args.kv_heads.value;
    if constexpr (Decode) {
      sequence = args.short_tiles.into(tile);
      first_row = (tile - sequence * args.short_tiles.value) * BlockRows;
    } else {
      // Late queries see the most keys, so their tiles go first. A sequence's tiles start at tile_start(sequence).
      const int wanted = args.prefill_tiles - 1 - tile;
      const auto tile_start = [&](int s) INLINE_LAMBDA { return Queries::start(args, s) * group / BlockRows + s; };
      sequence = 0;
      for (int end = args.sequences; end - sequence > 1;) {
        const int middle = (sequence + end) / 2;
        if (tile_start(middle) <= wanted) {
          sequence = middle;
        } else {
          end = middle;
        }
      }
      first_row = (wanted - tile_start(sequence)) * BlockRows;
    }
    queries = Queries::of(args, sequence);
    length = smaller(larger(args.lengths[sequence], 0), args.most_keys);
    rows = queries.count * group;
    if (first_row < 0 || first_row >= rows || queries.are_short(args) != Decode) return false;

    const KeyRange first = seen_by(args, first_row), last = seen_by(args, first_row + BlockRows - 1);
    keys = {first.begin, last.end}, seen_by_all = {last.begin, first.end};
    if constexpr (Decode) {
      const unsigned tiles = (larger(keys.end - keys.begin, 0) + Keys - 1) / Keys;
      const int begin = keys.begin;
      keys.begin = begin + tiles * block.slice / args.slices * Keys;
      keys.end = smaller<int>(keys.end, begin + tiles * (block.slice + 1) / args.slices * Keys);
    }
    return true;
  }

  // A row past the last stands in for the last, and is not stored.
  DEVICE int query_of(const AttentionArgs& args, int row) const { return args.group.into(smaller(row, rows - 1)); }
  DEVICE int head_of(const AttentionArgs& args, int row) const {
    return (kv_head - query_of(args, row)) * static_cast<int>(args.group.value) + smaller(row, rows - 1);
  }
  DEVICE char* row_in(const AttentionArgs& args, const Heads& heads, int row) const {
    return heads.data + (queries.first_token + query_of(args, row)) * heads.token_stride +
           head_of(args, row) * heads.head_stride;
  }

  DEVICE KeyRange seen_by(const AttentionArgs& args, int row) const {
    const int after = larger(length - queries.count + query_of(args, row) + 1, 0);
    return {larger(after - args.window, 0), args.causal ? after : length};
  }
};

// Where the slices of one short sequence's row are kept for the merge.
struct Partials {
  float* sums;
  float* statistics;

  // Rows are numbered by sequence, then query, then head.
  static DEVICE Partials of(const AttentionArgs& args, uint32_t row) {
    const int slots = partial_slots(args.slices, args.merge_team_log2);
    const int64_t at = int64_t{row} * slots, all = int64_t{args.short_rows} * slots;
    return {args.partials + at * args.head, args.partials + all * args.head + 2 * at};
  }

  // The slices that a merge team reads at once are interleaved by eights, so that its lanes read adjacent bytes.
  static DEVICE uint32_t sum_index(const AttentionArgs& args, uint32_t slice, uint32_t dimension) {
    const uint32_t member = slice & ((1 << args.merge_team_log2) - 1);
    return (slice - member) * args.head + ((dimension & ~7u) << args.merge_team_log2) + 8 * member + dimension % 8;
  }
};

// What turns a row's sums into its output. `most` and the sink are in base 2.
DEVICE float output_factor(const AttentionArgs& args, int head, float most, float denominator) {
  if (denominator == 0.0f) return 0.0f;
  if (args.sinks) {
    const float sink = args.sink_dtype == DType::kF32
                           ? static_cast<const float*>(args.sinks)[head]
                           : widen_half(static_cast<const uint16_t*>(args.sinks)[head], args.sink_dtype);
    denominator += power_of_two(sink * kLog2E - most);
  }
  return (args.v.scale ? *args.v.scale : 1.0f) / denominator;
}

}  // namespace vllm_rocm
