// The tiled GEMM's scheduler gives a workgroup its tokens, its rows of W and its stages of k.
//
// The kernel reaches X, W and Y through it alone. A tile's tokens may therefore be any rows of X and of Y, and fewer
// than the tile holds, as those of one expert are.
#pragma once

#include "gemm/launch.h"

namespace vllm_rocm {

// The row of the gate or of up that a gated launch's row stands for.
template <int Rows>
constexpr uint32_t gated_row(uint32_t row) {
  return row / Rows * (Rows / 2) + row % (Rows / 2);
}

// Every token meets every row of W. Neighbouring workgroups take the same rows, so that W is still in the cache.
//
// `Rows` are those of one wave. With a gate, their first half are the gate's and their second half the same rows of up.
// A lane then holds both sums of each of its activations.
template <int Tokens, int Rows>
class DenseTileScheduler {
 public:
  DEVICE DenseTileScheduler(const GemmArgs& args, Block block)
      : args_(args), split_(block.split), part_{args.w.data, args.out.bias.data, args.rows, 0, 0, args.type} {
    const uint32_t token_tiles = (static_cast<uint32_t>(args.out.n) + Tokens - 1) / Tokens;
    const uint32_t row_tile = block.index / token_tiles;
    if (args.has_later_parts && !args.is_gated) {
      UNROLL
      for (const WeightPart& later : args.later_parts) {
        part_.take_if(row_tile >= later.first_tile, later);
      }
    }
    first_row_ = (row_tile - part_.first_tile) * (kTiledWaves * Rows);
    first_token_ = (block.index - row_tile * token_tiles) * Tokens;
  }

  DEVICE int tokens() const { return min_of(args_.out.n - first_token_, Tokens); }
  DEVICE int split() const { return split_; }
  DEVICE const WeightPart& part() const { return part_; }

  // Past the edge of Y a tile repeats the last row or token. That costs less than a branch around each load.
  DEVICE uint32_t x_row(int t) const { return min_of(first_token_ + t, args_.out.n - 1); }

  // In a gated launch, the second half of a wave's rows are up's.
  template <class Stage>
  DEVICE typename Stage::Row weight_row(uint32_t r, bool is_second_half) const {
    const bool is_up = args_.is_gated && is_second_half;
    WeightPart own = part_;
    own.take_if(is_up, args_.later_parts[0]);
    const uint32_t row = min_of(row_in_part(r), part_.rows - 1) + (is_up ? args_.up_row : 0);
    return Stage::row(args_, own.w, own.type, row);
  }

  DEVICE int y_row(int t) const { return first_token_ + t; }
  DEVICE bool is_up(uint32_t r) const { return args_.is_gated && r % Rows >= Rows / 2; }
  DEVICE int row_in_part(uint32_t r) const { return args_.is_gated ? gated_row<Rows>(first_row_ + r) : first_row_ + r; }

  // The first stage of a split. One past the last split, it is the end of k.
  DEVICE uint32_t first_stage(int split, uint32_t stages) const {
    return static_cast<uint32_t>(uint64_t{stages} * split >> args_.choice.splits_log2);
  }

 private:
  const GemmArgs& args_;
  int split_;
  WeightPart part_;
  int first_row_;
  int first_token_;
};

}  // namespace vllm_rocm
