// The tiled GEMM's scheduler gives a workgroup its tokens, its rows of W and its stages of k.
//
// The kernel reaches X, W and Y through it alone. A tile's tokens may therefore be any rows of X and of Y, and fewer
// than the tile holds, as those of one expert are.
#pragma once

#include "gemm/launch.h"

namespace vllm_rocm {

// Every token meets every row of W. Neighbouring workgroups take the same rows, so that W is still in the cache.
template <int Tokens, int Rows>
class DenseTileScheduler {
 public:
  DEVICE DenseTileScheduler(const GemmArgs& args, Block block) : args_(args), split_(block.split) {
    const uint32_t token_tiles = (static_cast<uint32_t>(args.out.n) + Tokens - 1) / Tokens;
    const uint32_t row_tile = block.index / token_tiles;
    first_row_ = row_tile * Rows;
    first_token_ = (block.index - row_tile * token_tiles) * Tokens;
  }

  DEVICE int tokens() const { return min_of(args_.out.n - first_token_, Tokens); }
  DEVICE int split() const { return split_; }

  // Past the edge of Y a tile repeats the last row or token. That costs less than a branch around each load.
  DEVICE uint32_t x_row(int t) const { return min_of(first_token_ + t, args_.out.n - 1); }

  template <class Stage>
  DEVICE typename Stage::Row weight_row(int r) const {
    return Stage::row(args_.w, args_.groups, min_of(y_column(r), args_.out.m - 1));
  }

  DEVICE int y_row(int t) const { return first_token_ + t; }
  DEVICE int y_column(int r) const { return first_row_ + r; }

  // The first stage of a split. One past the last split, it is the end of k.
  DEVICE uint32_t first_stage(int split, uint32_t stages) const {
    return static_cast<uint32_t>(uint64_t{stages} * split >> args_.choice.splits_log2);
  }

 private:
  const GemmArgs& args_;
  int split_;
  int first_row_;
  int first_token_;
};

}  // namespace vllm_rocm
