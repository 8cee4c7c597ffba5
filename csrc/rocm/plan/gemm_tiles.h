// Every GEMM kernel that is compiled. Planners choose rows of this table, and launchers instantiate them.
#pragma once

#include "platform/arch.h"

namespace vllm_rocm {

enum class GemmKernel { kDot, kMatrix, kInt4Dot, kInt4Matrix, kInt4Columns, kInt4Exchange };

struct GemmTile {
  GemmKernel kernel;
  int tokens;
  int rows;
  int depth;            // Steps of k whose loads are in flight.
  int words = 4;        // In one load of W.
  int max_threads = 0;  // The launch bound, and the largest block that is planned.
};

// clang-format off
inline constexpr GemmTile kGemmTiles[] = {
    // kernel, tokens, rows, depth, words, max_threads
    {GemmKernel::kDot, 1, 1, 4, 4, 512},
    {GemmKernel::kDot, 1, 2, 2, 4, 512},
    {GemmKernel::kDot, 2, 2, 2, 4, 512},
    {GemmKernel::kDot, 4, 4, 1, 4, 256},
    {GemmKernel::kDot, 8, 4, 1, 4, 256},
    {GemmKernel::kMatrix, 8, 16, 2, 4, 512},
    {GemmKernel::kMatrix, 8, 16, 4, 4, 512},
    {GemmKernel::kMatrix, 16, 16, 2, 4, 512},
    {GemmKernel::kMatrix, 16, 16, 4, 4, 512},
    {GemmKernel::kMatrix, 32, 16, 2, 4, 512},
    {GemmKernel::kMatrix, 32, 32, 2, 4, 512},
    {GemmKernel::kInt4Dot, 1, 2, 1, 4, 512},
    {GemmKernel::kInt4Dot, 1, 4, 1, 4, 512},
    {GemmKernel::kInt4Dot, 2, 4, 1, 4, 256},
    {GemmKernel::kInt4Dot, 4, 4, 1, 4, 256},
    {GemmKernel::kInt4Dot, 1, 4, 1, 2, 256},
    {GemmKernel::kInt4Dot, 4, 4, 1, 2, 256},
    {GemmKernel::kInt4Dot, 4, 4, 1, 1, 256},
    {GemmKernel::kInt4Matrix, 8, 16, 1, 4, 512},
    {GemmKernel::kInt4Matrix, 8, 32, 1, 4, 512},
    {GemmKernel::kInt4Matrix, 16, 16, 1, 4, 512},
    {GemmKernel::kInt4Matrix, 16, 32, 1, 4, 512},
    {GemmKernel::kInt4Matrix, 32, 32, 1, 4, 256},
    {GemmKernel::kInt4Matrix, 32, 64, 1, 4, 256},
    {GemmKernel::kInt4Matrix, 8, 32, 1, 2, 512},
    {GemmKernel::kInt4Matrix, 16, 32, 1, 2, 512},
    {GemmKernel::kInt4Matrix, 32, 32, 1, 2, 256},
    {GemmKernel::kInt4Matrix, 8, 32, 2, 1, 512},
    {GemmKernel::kInt4Matrix, 16, 32, 2, 1, 512},
    {GemmKernel::kInt4Matrix, 32, 32, 2, 1, 256},
    {GemmKernel::kInt4Columns, 2, 16, 1, 4, 512},
    {GemmKernel::kInt4Columns, 2, 32, 1, 4, 512},
    {GemmKernel::kInt4Columns, 4, 16, 1, 4, 512},
    {GemmKernel::kInt4Columns, 4, 32, 1, 4, 512},
    {GemmKernel::kInt4Exchange, 8, 16, 1, 4, 512},
    {GemmKernel::kInt4Exchange, 8, 32, 1, 4, 512},
    {GemmKernel::kInt4Exchange, 16, 16, 1, 4, 512},
    {GemmKernel::kInt4Exchange, 16, 32, 1, 4, 512},
    {GemmKernel::kInt4Exchange, 32, 32, 1, 4, 256},
};
// clang-format on

inline constexpr int kFp8MaxTokens = 4;
inline constexpr int kInt4MaxTokens = 32;

constexpr bool is_int4(const GemmTile& tile) { return tile.kernel >= GemmKernel::kInt4Dot; }
constexpr bool is_dot(const GemmTile& tile) {
  return tile.kernel == GemmKernel::kDot || tile.kernel == GemmKernel::kInt4Dot;
}

// The row that equals `like` in all but its launch bound, or -1.
constexpr int gemm_tile_index(const GemmTile& like) {
  int index = 0;
  for (const GemmTile& tile : kGemmTiles) {
    if (tile.kernel == like.kernel && tile.tokens == like.tokens && tile.rows == like.rows &&
        tile.depth == like.depth && tile.words == like.words) {
      return index;
    }
    ++index;
  }
  return -1;
}

constexpr int gemm_launch_bound(const GemmTile& like) { return kGemmTiles[gemm_tile_index(like)].max_threads; }

constexpr bool tile_runs_on(const GemmTile& tile, Matrix matrix) {
  if (is_dot(tile)) return true;
  if (matrix == Matrix::kNone) return false;
  const bool rdna = matrix == Matrix::kWmmaMirrored || matrix == Matrix::kWmma16;
  if (rdna && tile.tokens * tile.rows > 1024) return false;  // Its 256 registers would spill.
  if (tile.kernel == GemmKernel::kInt4Columns) return k_groups(matrix) > 1;
  if (tile.kernel == GemmKernel::kInt4Exchange) return k_groups(matrix) == tile.words;
  return tile.words * k_groups(matrix) >= 4;  // The lanes' loads must make up a whole operand.
}

// The depth that keeps about as many loads in flight on every layout. RDNA3's lanes hold twice as much of a dense
// operand as the table assumes. AMD's hold one row of int4 weights, not two, which only a narrow X leaves room to
// double.
constexpr int depth_on(const GemmTile& tile, Matrix matrix) {
  if (tile.kernel == GemmKernel::kMatrix) return matrix == Matrix::kWmmaMirrored ? tile.depth / 2 : tile.depth;
  return !is_dot(tile) && tile.tokens <= 8 && tile.rows > 16 && matrix != Matrix::kMmaSync ? 2 * tile.depth
                                                                                           : tile.depth;
}

// Floats between two tokens of a wave's tile in LDS. The padding spreads a matrix tile's stores over the banks.
constexpr int partial_pitch(int rows) { return rows < 16 ? rows : rows + 4; }

}  // namespace vllm_rocm
