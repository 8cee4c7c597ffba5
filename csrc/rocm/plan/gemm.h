// Plans for Y = X W^T with few rows in X.
//
// A team of waves owns one tile of Y and shares out its k. A workgroup holds one or more teams. When the tiles are too
// few to fill the card, k is also cut into slices, whose fp32 partials a second kernel adds in order.
#pragma once

#include <optional>
#include <vector>

#include "plan/gemm_tiles.h"
#include "plan/geometry.h"

namespace vllm_rocm {

inline constexpr int kSumSlicesThreads = 256;
inline constexpr int kDequantizeThreads = 128;

struct GemmProblem {
  DType dtype;  // Of X.
  int n, m, k;
  bool dot_only = false;
  int group = 0;         // The group size of int4 weights; 0 when W has X's dtype.
  int w_alignment = 16;  // Of int4 rows, in bytes.
};

// Kernels find a group by a shift, so its size is a power of two unless it is the whole row.
constexpr bool is_int4_group(int64_t group, int64_t k) {
  return k > 0 && k % 8 == 0 &&
         (group == k || (group >= 8 && std::has_single_bit(static_cast<uint64_t>(group)) && k % group == 0));
}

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

// Whether the tile's kernel computes this problem correctly on this arch.
bool serves(const GemmTile& tile, const Arch& arch, const GemmProblem& problem);

// For int4: the run of k that is summed before one scale multiplies it. It never straddles a group.
int k_tile_of(const GemmTile& tile, const Arch& arch);

// The k that a wave covers each time round its loop.
int round_length(const GemmTile& tile, const Arch& arch, DType dtype);

// How many times a wave would go round its loop if it had all of k.
int64_t rounds_of(const GemmTile& tile, const Arch& arch, const GemmProblem& problem);
int64_t teams_of(const GemmTile& tile, const GemmProblem& problem);
int most_waves_log2(const GemmTile& tile, const Arch& arch);

// The rules, in gemm_rules.cpp.
GemmChoice default_choice(const Arch& arch, const GemmProblem& problem);

// n, m and k are positive.
GemmPlan plan_gemm(const Arch& arch, const GemmProblem& problem);

// Empty unless `choice` is right for this problem and fits this arch.
std::optional<GemmPlan> plan_gemm(const Arch& arch, const GemmProblem& problem, const GemmChoice& choice);

// Every plan worth timing for this problem, the default among them.
std::vector<GemmPlan> gemm_candidates(const Arch& arch, const GemmProblem& problem);

Geometry plan_sum_slices(int n, int m);
Geometry plan_dequantize(int m, int k);

std::string gemm_kernel_name(const GemmTile& tile, DType dtype);
std::vector<KernelDemand> gemm_demands(const Arch& arch);

}  // namespace vllm_rocm
