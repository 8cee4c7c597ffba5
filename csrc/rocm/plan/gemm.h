// Plans for Y = X W^T with few rows in X.
//
// A team of waves owns one tile of Y and shares out its k. A workgroup holds one or more teams. When the tiles are too
// few to fill the card, k is also cut into slices, whose fp32 partials a second kernel adds in order.
#pragma once

#include <optional>
#include <vector>

#include "plan/geometry.h"
#include "platform/arch.h"

namespace vllm_rocm {

enum class GemmKernel { kDot, kMatrix };

// One compiled kernel.
struct GemmTile {
  GemmKernel kernel;
  int tokens;
  int rows;
  int depth;        // Steps of k whose loads are in flight.
  int max_threads;  // The launch bound, and the largest block that is planned. A larger tile needs a smaller block.
};

// clang-format off
inline constexpr GemmTile kGemmTiles[] = {
    {GemmKernel::kDot, 1, 1, 4, 512},
    {GemmKernel::kDot, 1, 2, 2, 512},
    {GemmKernel::kDot, 1, 2, 4, 512},
    {GemmKernel::kDot, 1, 4, 2, 512},
    {GemmKernel::kDot, 1, 4, 1, 512},
    {GemmKernel::kDot, 2, 2, 2, 512},
    {GemmKernel::kDot, 2, 4, 1, 512},
    {GemmKernel::kDot, 4, 4, 1, 256},
    {GemmKernel::kDot, 8, 4, 1, 256},
    {GemmKernel::kMatrix, 8, 16, 2, 512},
    {GemmKernel::kMatrix, 8, 16, 4, 512},
    {GemmKernel::kMatrix, 8, 32, 2, 512},
    {GemmKernel::kMatrix, 16, 16, 2, 512},
    {GemmKernel::kMatrix, 16, 16, 4, 512},
    {GemmKernel::kMatrix, 16, 32, 2, 512},
    {GemmKernel::kMatrix, 16, 48, 2, 512},
    {GemmKernel::kMatrix, 16, 64, 2, 256},
    {GemmKernel::kMatrix, 32, 16, 2, 512},
    {GemmKernel::kMatrix, 32, 16, 4, 512},
    {GemmKernel::kMatrix, 32, 32, 2, 512},
    {GemmKernel::kMatrix, 32, 48, 1, 512},
    {GemmKernel::kMatrix, 32, 48, 2, 256},
    {GemmKernel::kMatrix, 32, 64, 1, 512},
    {GemmKernel::kMatrix, 32, 64, 2, 256},
};
// clang-format on

constexpr int gemm_launch_bound(GemmKernel kernel, int tokens, int rows, int depth) {
  for (const GemmTile& t : kGemmTiles) {
    if (t.kernel == kernel && t.tokens == tokens && t.rows == rows && t.depth == depth) return t.max_threads;
  }
  return 0;
}

// RDNA3's lanes hold twice as much of each operand, so half the steps keep as many loads in flight.
constexpr int matrix_depth(Matrix matrix, int depth) {
  return matrix == Matrix::kWmmaMirrored && depth > 1 ? depth / 2 : depth;
}

inline constexpr int kSumSlicesThreads = 256;

// Floats between two tokens of a wave's tile in LDS. The padding spreads a matrix tile's stores over the banks.
constexpr int partial_pitch(int rows) { return rows < 16 ? rows : rows + 4; }

struct GemmProblem {
  DType dtype;
  int n, m, k;
  bool dot_only = false;
};

// Each count is a power of two, so that kernels find their place without dividing.
struct GemmChoice {
  int tile = 0;
  int k_waves_log2 = 0;
  int teams_log2 = 0;
  int slices_log2 = 0;

  // As one integer, to pass through an op's schema.
  constexpr int64_t code() const { return tile | k_waves_log2 << 8 | teams_log2 << 12 | slices_log2 << 16; }
  static constexpr GemmChoice from_code(int64_t code) {
    const auto field = [&](int shift, int mask) { return static_cast<int>(code >> shift & mask); };
    return {field(0, 255), field(8, 15), field(12, 15), field(16, 15)};
  }
};

struct GemmPlan {
  GemmChoice choice;
  int token_tiles_log2;
  Geometry geometry;
  int64_t partial_floats;  // Zero unless k is sliced.
};

// n, m and k are positive.
GemmPlan plan_gemm(const Arch& arch, const GemmProblem& problem);

// Empty unless `choice` is right for this problem and fits this arch.
std::optional<GemmPlan> plan_gemm(const Arch& arch, const GemmProblem& problem, const GemmChoice& choice);

// Every plan worth timing for this problem, the default among them.
std::vector<GemmPlan> gemm_candidates(const Arch& arch, const GemmProblem& problem);

Geometry plan_sum_slices(int n, int m);

std::string gemm_kernel_name(const GemmTile& tile, DType dtype);
std::vector<KernelDemand> gemm_demands(const Arch& arch);

}  // namespace vllm_rocm
