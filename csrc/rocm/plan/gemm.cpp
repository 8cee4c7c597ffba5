#include "plan/gemm.h"

namespace vllm_rocm {
namespace {

constexpr int kTileCount = std::size(kGemmTiles);
constexpr int kMaxSlicesLog2 = 6;

int lds_per_wave(const GemmTile& tile) { return tile.tokens * partial_pitch(tile.rows) * 4; }

// The k that one wave covers with one load from each of its rows.
int k_step_of(const GemmTile& tile, const Arch& arch, DType dtype) {
  const int lanes = is_dot(tile) ? arch.wave : k_groups(arch.matrix);
  if (is_int4(tile)) return 8 * tile.words * lanes;
  return is_dot(tile) ? lanes * 16 / size_of(dtype) : 32;
}

// Whether the same kernel has a tile that is nearer to n, or loads more at once, and serves as well.
bool is_outdone(const GemmTile& tile, const Arch& arch, const GemmProblem& problem) {
  return std::any_of(std::begin(kGemmTiles), std::end(kGemmTiles), [&](const GemmTile& other) {
    if (other.kernel != tile.kernel || !serves(other, arch, problem)) return false;
    if (other.words != tile.words) return other.words > tile.words;
    return tile.tokens < problem.n ? other.tokens > tile.tokens
                                   : other.tokens >= problem.n && other.tokens < tile.tokens;
  });
}

}  // namespace

int k_tile_of(const GemmTile& tile, const Arch& arch) {
  return 8 * tile.words * (tile.kernel == GemmKernel::kInt4Matrix ? k_groups(arch.matrix) : 1);
}

bool serves(const GemmTile& tile, const Arch& arch, const GemmProblem& p) {
  if (!tile_runs_on(tile, arch.matrix) || is_int4(tile) != (p.group > 0) || (p.dot_only && !is_dot(tile))) return false;
  if (is_fp8(p.dtype)) return tile.kernel == GemmKernel::kDot && tile.tokens <= kFp8MaxTokens;
  if (!is_int4(tile)) return true;
  if (tile.kernel == GemmKernel::kInt4Columns && p.n > tile.tokens) return false;
  if (tile.kernel == GemmKernel::kInt4Exchange && p.k % k_step_of(tile, arch, p.dtype)) return false;
  return p.group % k_tile_of(tile, arch) == 0 && 4 * tile.words <= p.w_alignment;
}

int round_length(const GemmTile& tile, const Arch& arch, DType dtype) {
  return depth_on(tile, arch.matrix) * k_step_of(tile, arch, dtype);
}

int64_t rounds_of(const GemmTile& tile, const Arch& arch, const GemmProblem& problem) {
  return ceil_div(problem.k, round_length(tile, arch, problem.dtype));
}

int64_t teams_of(const GemmTile& tile, const GemmProblem& problem) {
  return ceil_div(problem.m, tile.rows) << ceil_log2(ceil_div(problem.n, tile.tokens));
}

int most_waves_log2(const GemmTile& tile, const Arch& arch) {
  return floor_log2(std::min(tile.max_threads / arch.wave, arch.lds_bytes / lds_per_wave(tile)));
}

std::optional<GemmPlan> plan_gemm(const Arch& arch, const GemmProblem& problem, const GemmChoice& choice) {
  if (choice.tile < 0 || choice.tile >= kTileCount || choice.slices_log2 > kMaxSlicesLog2) return std::nullopt;
  const GemmTile& tile = kGemmTiles[choice.tile];
  const int waves_log2 = choice.k_waves_log2 + choice.teams_log2;
  if (!serves(tile, arch, problem) || waves_log2 > most_waves_log2(tile, arch)) return std::nullopt;
  if (teams_of(tile, problem) > kMaxBlocks) return std::nullopt;
  const int slices = 1 << choice.slices_log2;
  const Geometry geometry{ceil_div(teams_of(tile, problem), 1 << choice.teams_log2), slices, arch.wave << waves_log2,
                          lds_per_wave(tile) << waves_log2};
  return GemmPlan{choice, ceil_log2(ceil_div(problem.n, tile.tokens)), geometry,
                  slices > 1 ? int64_t{slices} * problem.n * problem.m : 0};
}

GemmPlan plan_gemm(const Arch& arch, const GemmProblem& problem) {
  if (const auto plan = plan_gemm(arch, problem, default_choice(arch, problem))) return *plan;
  throw std::runtime_error(text("no plan for a product of ", problem.n, " x ", problem.m, " x ", problem.k));
}

std::vector<GemmPlan> gemm_candidates(const Arch& arch, const GemmProblem& problem) {
  std::vector<GemmPlan> plans{plan_gemm(arch, problem)};
  const int64_t default_code = plans[0].choice.code();
  for (int index = 0; index < kTileCount; ++index) {
    const GemmTile& tile = kGemmTiles[index];
    if (!serves(tile, arch, problem) || is_outdone(tile, arch, problem)) continue;
    const int most = most_waves_log2(tile, arch), rounds_log2 = ceil_log2(rounds_of(tile, arch, problem));
    for (int k_waves = 0; k_waves <= std::min(most, rounds_log2); ++k_waves) {
      for (int teams = 0; k_waves + teams <= most; ++teams) {
        for (int slices = 0; slices <= std::min(kMaxSlicesLog2, rounds_log2 - k_waves); ++slices) {
          const auto plan = plan_gemm(arch, problem, {index, k_waves, teams, slices});
          if (!plan || (slices && (plan->geometry.blocks << slices) > 2 * arch.compute_units)) break;
          if (plan->choice.code() != default_code) plans.push_back(*plan);
        }
      }
    }
  }
  return plans;
}

Geometry plan_sum_slices(int n, int m) { return {ceil_div(m, kSumSlicesThreads), n, kSumSlicesThreads, 0}; }
Geometry plan_dequantize(int m, int k) { return {m * ceil_div(k / 8, kDequantizeThreads), 1, kDequantizeThreads, 0}; }

std::string gemm_kernel_name(const GemmTile& tile, DType dtype) {
  constexpr std::string_view kNames[] = {"dot_gemm",         "matrix_gemm",      "int4_dot_gemm",
                                         "int4_matrix_gemm", "int4_column_gemm", "int4_exchange_gemm"};
  const std::string_view name = kNames[static_cast<int>(tile.kernel)];
  if (is_int4(tile)) return template_name(name, dtype, tile.tokens, tile.rows, tile.depth, tile.words);
  return template_name(name, dtype, tile.tokens, tile.rows, tile.depth);
}

std::vector<KernelDemand> gemm_demands(const Arch& arch) {
  std::vector<KernelDemand> demands{{"sum_slices", plan_sum_slices(1, 1).threads, 0}};
  for (const DType dtype : {DType::kF16, DType::kBf16, DType::kE4m3fn, DType::kE4m3fnuz}) {
    if (is_half(dtype)) demands.push_back({template_name("int4_dequantize", dtype), plan_dequantize(1, 8).threads, 0});
    for (const GemmTile& tile : kGemmTiles) {
      if (!serves(tile, arch, {dtype, 1, 1, 128, false, is_int4(tile) ? 128 : 0})) continue;
      const int waves_log2 = most_waves_log2(tile, arch);
      demands.push_back({gemm_kernel_name(tile, dtype), arch.wave << waves_log2, lds_per_wave(tile) << waves_log2});
    }
  }
  return demands;
}

}  // namespace vllm_rocm
