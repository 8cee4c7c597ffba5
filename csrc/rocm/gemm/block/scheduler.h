// Gives a workgroup of the block GEMM its tokens and its rows of W. All its waves have the same, and split k.
//
//   without experts    neighbouring workgroups take the same rows for other tokens, so that W is still in the cache
//   with experts       a slot of moe/pairs.h has a workgroup for each block of its expert's rows
//   down, by token     a slot is a token, and a team of waves takes each of its pairs, as if they were more of k
//   gated by team      one team of waves has rows of the gate, and a second the same rows of up
#pragma once

#include "gemm/block/launch.h"
#include "gemm/formats/tile_row.h"
#include "moe/pairs.h"
#include "platform/wave_sync.h"

namespace vllm_rocm {

// A workgroup's rows. With a gate apart, the first half of its row tiles are the gate's and the second half up's.
struct RowRange {
  GateAndUp source;
  uint32_t first_row;
  uint32_t count;

  // Past the last row, a tile repeats that row's. That costs less than a branch around each load.
  template <int RowTiles>
  DEVICE RowSource tile(const BlockArgs& args, int i) const {
    const bool is_up = RowTiles > 1 && i >= RowTiles / 2 && args.gating == Gating::kApart;
    const uint32_t first = is_up ? first_row + source.up_row : first_row;
    const uint32_t later = (is_up ? i - RowTiles / 2 : i) << args.tile_rows_log2;
    const MatrixView w{is_up ? source.up : source.w, args.w_stride};
    return {w, first + min_of(later, count - 1), first + count - 1, args.vectors, args.groups, args.row_major};
  }

  // By team, the rows of the waves that have up, or of those that have the gate.
  DEVICE RowRange of_team(bool is_up) const {
    const GateAndUp own{is_up ? source.up : source.w, nullptr, 0, {is_up ? source.up_type.word : source.type.word}};
    return {own, first_row + (is_up ? source.up_row : 0), count};
  }

  // Where the sum of the range's row `index` lies among the rows of all the tiles. By token, each pair's sums must lie
  // in the same place, so its experts must all start a row tile.
  template <int RowTiles>
  DEVICE uint32_t place_of(const BlockArgs& args, uint32_t index, bool is_up) const {
    const uint32_t row = first_row + index + (is_up ? source.up_row : 0);
    return ((index >> args.tile_rows_log2) + (is_up ? RowTiles / 2 : 0)) * kTileRows + row % kTileRows;
  }
};

template <class G, int Tokens, bool TakesExperts>
class BlockScheduler {
 public:
  // Every thread of the workgroup must make this.
  DEVICE BlockScheduler(const BlockArgs& args, uint32_t block) {
    if (has_experts(args)) {
      const uint32_t slot = args.experts.row_blocks.divide(block);
      row_block_ = block - slot * args.experts.row_blocks.value;
      take_slot(args, slot);
    } else {
      row_block_ = block >> args.token_tiles_log2;
      first_x_row_ = first_y_row_ = (block - (row_block_ << args.token_tiles_log2)) * Tokens;
      tokens_ = min_of<int>(args.tokens - first_x_row_, Tokens);
    }
  }

  static DEVICE bool has_experts(const BlockArgs& args) {
    return TakesExperts && __builtin_expect(args.has_experts, false);
  }
  static DEVICE bool is_by_token(const BlockArgs& args) {
    return TakesExperts && __builtin_expect(args.is_by_token, false);
  }

  DEVICE int tokens() const { return tokens_; }
  DEVICE float weight() const { return weight_; }
  DEVICE uint32_t expert() const { return expert_; }
  DEVICE bool is_shared() const { return expert_ == kSharedExpert; }

  // Past its last token a tile repeats that one.
  DEVICE uint32_t x_row(const BlockArgs& args, int t) const {
    t = min_of(t, tokens_ - 1);
    return is_listed_ ? list(args)[Tokens + t] : first_x_row_ + t;
  }
  DEVICE uint32_t y_row(const BlockArgs& args, int t) const { return is_listed_ ? list(args)[t] : first_y_row_ + t; }

  // Takes one of the token's pairs. The last is the shared expert's, if there is one.
  DEVICE void take_pair(const BlockArgs& args, uint32_t choice) {
    const Pairs& pairs = args.experts.pairs;
    if (choice == pairs.top_k) {
      first_x_row_ = pairs.count + first_y_row_;
      expert_ = kSharedExpert;
      weight_ = shared_weight(args.experts.shared, first_y_row_);
      return;
    }
    first_x_row_ = first_y_row_ * pairs.top_k + choice;
    const uint32_t expert = expert_of(pairs, first_x_row_);
    const float weight = weight_of(pairs, first_x_row_);
    expert_ = agreed(expert);
    weight_ = expert_ == kNoExpert ? 0.0f : weight;
  }

  // The workgroup's part of W, and its first row there. The first part's bias is in `args.out`.
  struct Part {
    WeightPart part;
    uint32_t first_row;
  };

  DEVICE Part part(const BlockArgs& args) const {
    WeightPart part{args.source.w, nullptr, static_cast<int>(args.rows), args.first_column, 0, args.source.type};
    if (args.has_later_parts) {
      UNROLL
      for (int i = 0; i < kMaxParts - 1; ++i) {
        part.take_if(row_block_ >= args.later_parts[i].first_tile, args.later_parts[i]);
      }
    }
    return {part, (row_block_ - part.first_tile) * args.block_rows};
  }

  DEVICE RowRange rows(const BlockArgs& args) const {
    const auto [own, first_row] = part(args);
    const GateAndUp& source = args.source;
    RowRange range{{own.w, source.up, source.up_row, own.type, source.up_type}, first_row, own.rows - first_row};
    if (!has_experts(args)) {
      return range;
    }
    if (is_shared()) {
      range.source = {args.shared.w, args.shared.up, args.shared.up_row, args.shared.type, args.shared.up_type};
    } else {
      range.first_row += expert_ * args.experts.expert_rows;
    }
    return range;
  }

 private:
  static constexpr uint32_t kSharedExpert = kNoExpert - 1;

  static DEVICE const uint32_t* list(const BlockArgs& args) {
    return reinterpret_cast<const uint32_t*>(lds<char>() + args.experts.list_offset);
  }

  // Every branch ends with the same member. LLVM would merge stores to different ones, through a pointer to scratch.
  DEVICE void take_slot(const BlockArgs& args, uint32_t slot) {
    const ExpertSlots& slots = args.experts;
    if (is_by_token(args)) {
      first_x_row_ = first_y_row_ = slot;
      tokens_ = 1;
    } else if (slot >= args.first_shared_slot) {
      const uint32_t token = (slot - args.first_shared_slot) * Tokens;
      expert_ = kSharedExpert;
      first_y_row_ = slots.pairs.count + token;
      first_x_row_ = args.gating == Gating::kNone ? first_y_row_ : token;
      tokens_ = min_of<int>(args.tokens - token, Tokens);
    } else {
      const TilePairs<G, Tokens> pairs(slots, slot);
      expert_ = agreed(pairs.expert());
      is_listed_ = pairs.is_listed();
      first_x_row_ = slots.pairs_per_x_row.divide(slot);
      first_y_row_ = slot;
      tokens_ = agreed(pairs.tokens());
    }
  }

  uint32_t row_block_;
  uint32_t first_x_row_;
  uint32_t first_y_row_;
  int tokens_;
  uint32_t expert_ = 0;
  float weight_ = 1.0f;
  bool is_listed_ = false;
};

}  // namespace vllm_rocm
