// A GEMM's scheduler gives each wave its tile of Y and its part of k.
//
//   workgroup   | team 0                      | team 1 ...        a team computes one Tokens x Rows tile
//   team        | wave 0 | wave 1 | ...       |
//   k           | iteration 0: wave 0 | iteration 1: wave 1 | ... | then the next split's waves | wave 0 again ...
#pragma once

#include "gemm/launch.h"
#include "platform/wave.h"

namespace vllm_rocm {

// Every token meets every row of W. A team's tile lies within one part of W. In a gated product the teams work in
// pairs: the even one has rows of the gate, and the odd one the same rows of up.
template <class G, int Tokens, int Rows>
class DenseScheduler {
 public:
  DEVICE DenseScheduler(const GemmArgs& args, Block block) : args_(args), block_(block) {
    const GemmChoice& choice = args.choice;
    const int wave = wave_index<G>();
    first_iteration_ = (block.split << choice.k_waves_log2) + (wave & ((1 << choice.k_waves_log2) - 1));
    iteration_stride_log2_ = choice.k_waves_log2 + choice.splits_log2;
    tile_ = tile_of(wave);
  }

  struct Tile {
    WeightPart part;
    int first_row;  // In its part. It may be past the end.
    int first_token;
    bool is_up;
  };

  DEVICE const Tile& tile() const { return tile_; }
  DEVICE int split() const { return block_.split; }

  // Past the edge of Y a tile repeats the last row or token. That costs less than a branch around each load.
  DEVICE DenseRow weight_row(int r, bool pin) const {
    return {
        {tile_.part.w, args_.w.stride}, static_cast<uint32_t>(min_of(tile_.first_row + r, tile_.part.rows - 1)), pin};
  }

  DEVICE uint32_t token(int t) const { return min_of(tile_.first_token + t, args_.out.n - 1); }

  // Where along k this wave's iteration i is. Waves take turns, so that together they read adjacent bytes.
  DEVICE uint32_t k_iteration(int i) const { return first_iteration_ + (i << iteration_stride_log2_); }

  // This wave's iterations. The two lengths may be in any one unit.
  DEVICE int iterations(uint32_t row_length, uint32_t iteration_length) const {
    const int in_row = static_cast<int>((row_length + iteration_length - 1) / iteration_length);
    const int last = tile_.first_token < args_.out.n ? in_row - 1 : -1;
    return ((last - first_iteration_) >> iteration_stride_log2_) + 1;
  }

 private:
  // Neighbouring teams take the same rows for other tokens, so that W is still in the cache.
  DEVICE Tile tile_of(uint32_t wave) const {
    const uint32_t team = (block_.index << args_.choice.teams_log2) + (wave >> args_.choice.k_waves_log2);
    const uint32_t is_up = team & args_.is_gated;
    const uint32_t tile = team >> args_.is_gated;
    const uint32_t row_tile = tile >> args_.token_tiles_log2;
    WeightPart part{args_.w.data, args_.out.bias.data, args_.rows, 0, 0};
    if (args_.has_later_parts) {
      part.take_if(args_.is_gated ? is_up : row_tile >= args_.later_parts[0].first_tile, args_.later_parts[0]);
      part.take_if(row_tile >= args_.later_parts[1].first_tile, args_.later_parts[1]);
      part.take_if(row_tile >= args_.later_parts[2].first_tile, args_.later_parts[2]);
    }
    const int first_row = (row_tile - part.first_tile) * Rows;
    const int first_token = (tile & ((1 << args_.token_tiles_log2) - 1)) * Tokens;
    return {part, first_row, first_token, is_up != 0};
  }

  const GemmArgs& args_;
  Block block_;
  Tile tile_;
  int first_iteration_;
  int iteration_stride_log2_;
};

}  // namespace vllm_rocm
