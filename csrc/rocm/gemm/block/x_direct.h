// X for the matrix unit, in its own dtype and straight from memory. A lane's loads are its operands.
#pragma once

#include "gemm/block/launch.h"
#include "platform/mma.h"

namespace vllm_rocm {

// `Codes` says which of a step's vectors a lane holds. The steps of a row are `StepPitch` vectors apart.
template <class G, class T, int Tokens, int Depth, class Codes, int StepPitch = kStepVectors>
class XDirect {
  using Tile = MatrixTile<G>;
  static constexpr int kTokenTiles = (Tokens + 15) / 16;
  static constexpr int kRows = Tile::template kLiveRows<Tokens>;

  // X takes several times the registers of the weights that it meets, so only its first chunks are loaded with them.
  static constexpr int kHeldChunks = min_of(max_of(4 / (kTokenTiles * kRows * Tile::kVectors), 1), 4 * Depth);

 public:
  using Value = T;
  static constexpr bool kIsStaged = false;

  template <class XRow>
  DEVICE XDirect(const BlockArgs& args, char*, const XRow& x_row) : vectors_(args.vectors) {
    unrolled<kTokenTiles, kRows>(
        [&](int i, int r) INLINE_LAMBDA { rows_[i][r] = args.x.data + x_row(16 * i + Tile::row(r)) * args.x.stride; });
  }

  DEVICE void fetch_before_weights(uint32_t, bool) {}

  DEVICE void fetch_after_weights(uint32_t iteration, bool is_tail) {
    first_ = iteration * (Depth * StepPitch) + Codes::lane_vector(Tile::group());
    unrolled<kHeldChunks, kTokenTiles>([&](int j, int i)
                                           INLINE_LAMBDA { held_[j][i] = read(j / 4, j % 4, i, is_tail); });
  }

  DEVICE void arrive(bool) {}

  // Chunk j of step d, for the tokens from 16 i. Past the end of k it is zeros.
  DEVICE typename Tile::Operand operand(int d, int j, int i, bool is_tail) const {
    auto operand = 4 * d + j < kHeldChunks ? held_[4 * d + j][i] : read(d, j, i, is_tail);
    unrolled<kRows, Tile::kVectors>([&](int r, int v) INLINE_LAMBDA {
      operand.vector[r][v] = zeros_unless(!is_tail || first_ + later(d, j, v) < vectors_, operand.vector[r][v]);
    });
    return operand;
  }

  DEVICE float factor(int, int) const { return 1.0f; }

 protected:
  static constexpr uint32_t later(int d, int j, int v) { return d * StepPitch + Codes::later_vector(j, v); }

  DEVICE typename Tile::Operand read(int d, int j, int i, bool is_tail) const {
    typename Tile::Operand operand{};
    unrolled<kRows, Tile::kVectors>([&](int r, int v) INLINE_LAMBDA {
      const char* from = is_tail ? rows_[i][r] + 16 * min_of(first_ + later(d, j, v), vectors_ - 1)
                                 : rows_[i][r] + 16 * first_ + 16 * later(d, j, v);
      operand.vector[r][v] = load<Bytes16>(from);
    });
    return operand;
  }

 private:
  const uint32_t vectors_;
  uint32_t first_;
  const char* rows_[kTokenTiles][kRows];
  typename Tile::Operand held_[kHeldChunks][kTokenTiles];
};

}  // namespace vllm_rocm
