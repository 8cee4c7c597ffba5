// What lies between a sparse layer's projections and its choice of blocks, for vLLM's paged caches.
//
// A wave takes one head of a token: a query, a key with its value, an index query, or the index key. If the token
// completes a block, the last of those waves stores the block's key.
//
// Each sequence keeps its latest raw index keys in a ring, for the block that a later pass completes. Only a pass's
// first block can read the ring. So the wave of that block also writes it, afterwards.
#pragma once

#include "platform/launch.h"
#include "sparse/lane_pairs.h"
#include "sparse_pages/launch.h"

namespace vllm_rocm {

template <class G>
class PreparedToken {
  using Head = LaneHead<G, kMaxIndexHead>;
  using Pairs = typename Head::Pairs;
  static constexpr int kAxes = 3;

 public:
  DEVICE PreparedToken(const PrepareArgs& args, int token) : args_(args), token_(token) {}

  DEVICE void write_query(const HeadGroup& group, int index) const {
    const Head head(group.layout);
    const Pairs q = head.read(head_of(group.q, token_, index));
    const Pairs angles = angles_at(head, positions_of(token_));
    head.write_prepared(head_of(group.q_out, token_, index), q, head.read(group.q_weight), angles);
  }

  DEVICE void write_key_and_value(int index) const {
    const Head head(args_.main.layout);
    const uint64_t slot = args_.kv_slots.slots[token_];
    const Pairs k = head.read(head_of(args_.main.k, token_, index));
    const Pairs v = head.read(head_of(args_.v, token_, index));
    const Pairs weight = head.read(args_.main.k_weight);
    const Pairs angles = angles_at(head, positions_of(token_));
    if (slot < args_.kv_slots.count) {
      head.write_prepared(head_at(args_.k_cache, args_.kv_slots, slot, index), k, weight, angles);
      head.write(head_at(args_.v_cache, args_.kv_slots, slot, index), v);
    }
  }

  DEVICE void write_index_key() const {
    const uint32_t sequence = args_.sequences[token_];
    const uint64_t place = args_.places[token_];
    if (sequence >= args_.sequence_count || place >= kMaxExtent / 2) {
      return;
    }
    const int first = max_of(args_.starts[sequence], 0);
    const int end = min_of(args_.starts[sequence + 1], args_.tokens);
    const Pass pass{static_cast<int>(place), token_ - first, ring_of(sequence)};
    if (pass.earlier < 0 || pass.earlier > pass.place || token_ >= end) {
      return;
    }
    const int size = args_.block_size.value;
    const int in_block = pass.place - args_.block_size.divide(pass.place) * size;
    const bool completes = in_block == size - 1;
    if (completes) {
      PreparedToken(reread_arguments(args_), token_).write_block_key(pass);
    }
    const bool ends_first_block = pass.earlier <= in_block && (completes || token_ == end - 1);
    if (pass.ring && ends_first_block) {
      block_barrier();  // No lane may still be reading the ring.
      PreparedToken(reread_arguments(args_), token_).write_ring(pass, end);
    }
  }

 private:
  struct Positions {
    int64_t on_axis[kAxes];
  };

  struct Pass {
    int place;    // This token's, in its sequence.
    int earlier;  // The sequence's tokens before this one in the pass.
    char* ring;   // Null if the sequence has none. Its rows then count as zeros.
  };

  static DEVICE char* head_of(const HeadsView& heads, int token, int index) {
    return heads.data + token * heads.token_stride + index * heads.head_stride;
  }

  static DEVICE char* head_at(const PagedHeads& cache, const PagedSlots& slots, uint64_t slot, int index) {
    const uint32_t page = slots.page_size.divide(static_cast<uint32_t>(slot));
    const uint32_t row = static_cast<uint32_t>(slot) - page * slots.page_size.value;
    return cache.data + page * cache.page_stride + row * cache.row_stride + index * cache.head_stride;
  }

  // Ring 0 stands for padding.
  DEVICE char* ring_of(uint32_t sequence) const {
    const uint32_t ring = args_.ring_pages.table.data[sequence * args_.ring_pages.table.stride];
    return ring != 0 && ring < args_.ring_pages.count ? args_.rings.data + ring * args_.rings.page_stride : nullptr;
  }

  DEVICE char* row_of(char* ring, int place) const {
    const Divisor rows = args_.ring_pages.size;
    return ring + (place - rows.divide(place) * rows.value) * args_.rings.row_stride;
  }

  static DEVICE Positions positions_at(const char* first, int64_t stride) {
    return {{load<int64_t>(first), load<int64_t>(first + stride), load<int64_t>(first + 2 * stride)}};
  }

  DEVICE Positions positions_of(int token) const {
    return positions_at(args_.rotation.positions + token * sizeof(int64_t), args_.rotation.axis_stride);
  }

  DEVICE Pairs angles_at(const Head& head, const Positions& positions) const {
    const Rotation& rotation = args_.rotation;
    const auto row_on = [&](int axis) INLINE_LAMBDA {
      return static_cast<int>(min_of<int64_t>(max_of<int64_t>(positions.on_axis[axis], 0), rotation.last_row));
    };
    // A choice among the three would become an index, and put them in scratch memory.
    const int first_row = row_on(0);
    const int to_second = row_on(1) - first_row;
    const int to_third = row_on(2) - first_row;
    const int pairs = args_.main.layout.rotated_pairs;
    return Head::pairs_from([&](int i, int j) INLINE_LAMBDA {
      const int pair = head.element(i, 0, pairs);
      const bool is_second = pair % kAxes == 1 && pair / kAxes < rotation.second_axis_pairs;
      const bool is_third = pair % kAxes == 2 && pair / kAxes < rotation.third_axis_pairs;
      const char* row =
          rotation.table + (first_row + is_second * to_second + is_third * to_third) * rotation.row_stride;
      return widen_half(load<uint16_t>(row + 2 * (pair + j * pairs)), args_.main.layout.dtype);
    });
  }

  // Those of the token so many places before this one.
  DEVICE Positions earlier_positions(const Pass& pass, int back) const {
    if (!args_.rings_hold_positions) {
      return {{pass.place - back, pass.place - back, pass.place - back}};
    }
    if (back <= pass.earlier) {
      return positions_of(token_ - back);
    }
    if (!pass.ring) {
      return {};
    }
    return positions_at(row_of(pass.ring, pass.place - back) + 2 * args_.index.layout.head, sizeof(int64_t));
  }

  DEVICE void write_block_key(const Pass& pass) const {
    const uint64_t slot = args_.block_slots.slots[token_];
    if (slot >= args_.block_slots.count) {
      return;
    }
    const Head head(args_.index.layout);
    const int size = args_.block_size.value;
    const Pairs angles = angles_at(head, earlier_positions(pass, size - 1));
    const Pairs weight = head.read(args_.index.k_weight);
    const Pairs mean = head.rounded(head.mean_of(size, [&](int back) INLINE_LAMBDA {
      const bool is_new = back <= pass.earlier;
      const bool is_cached = !is_new && pass.ring;
      const char* own = head_of(args_.index.k, is_new ? token_ - back : token_, 0);
      return BlockMember{is_cached ? row_of(pass.ring, pass.place - back) : own, is_cached, is_new || is_cached};
    }));
    head.write_prepared(head_at(args_.block_keys, args_.block_slots, slot, 0), mean, weight, angles);
  }

  // With the last tokens of the pass, as many as the ring has rows.
  DEVICE void write_ring(const Pass& pass, int end) const {
    const Head head(args_.index.layout);
    const int lane = lane_index<G>();
    NO_UNROLL
    for (int token = max_of<int>(token_ - pass.earlier, end - args_.ring_pages.size.value); token < end; ++token) {
      char* const row = row_of(pass.ring, pass.place + token - token_);
      const char* position = args_.rotation.positions + min_of(lane, kAxes - 1) * args_.rotation.axis_stride;
      const int64_t own_position = load<int64_t>(position + token * sizeof(int64_t));
      head.write(row, head.read(head_of(args_.index.k, token, 0)));
      if (args_.rings_hold_positions && lane < kAxes) {
        store(row + 2 * args_.index.layout.head + lane * sizeof(int64_t), own_position);
      }
    }
  }

  const PrepareArgs& args_;
  const int token_;
};

struct prepare_sparse {
  using Args = PrepareArgs;
  static constexpr int kMaxThreads = kIndexerMaxThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  // The index key has the most to do, so it starts first.
  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const int kv_head = block.split - 1;
    const int index_head = kv_head - args.kv_heads;
    const int head = index_head - args.index.heads;
    if (head >= 0) {
      const Args& own = reread_arguments(args);
      PreparedToken<G>(own, block.index).write_query(own.main, head);
    } else if (index_head >= 0) {
      const Args& own = reread_arguments(args);
      PreparedToken<G>(own, block.index).write_query(own.index, index_head);
    } else if (kv_head >= 0) {
      PreparedToken<G>(reread_arguments(args), block.index).write_key_and_value(kv_head);
    } else {
      PreparedToken<G>(reread_arguments(args), block.index).write_index_key();
    }
  }
};

}  // namespace vllm_rocm
