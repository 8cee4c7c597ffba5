#include "plan/gemm.h"

namespace vllm_rocm {
namespace {

constexpr int kTileCount = std::size(kGemmTiles);
constexpr int kMaxSlicesLog2 = 6;

bool runs_on(const GemmTile& tile, const Arch& arch) { return tile.kernel == GemmKernel::kDot || has_matrix(arch); }

int lds_per_wave(const GemmTile& tile) { return tile.tokens * partial_pitch(tile.rows) * 4; }

int most_waves_log2(const GemmTile& tile, const Arch& arch) {
  return floor_log2(std::min(tile.max_threads / arch.wave, arch.lds_bytes / lds_per_wave(tile)));
}

// How many times a wave would go round its loop if it had all of k.
int64_t rounds_of(const GemmTile& tile, const Arch& arch, const GemmProblem& problem) {
  if (tile.kernel == GemmKernel::kMatrix) return ceil_div(problem.k, 32 * matrix_depth(arch.matrix, tile.depth));
  return ceil_div(problem.k, tile.depth * arch.wave * 16 / size_of(problem.dtype));
}

int64_t teams_of(const GemmTile& tile, const GemmProblem& problem) {
  return ceil_div(problem.m, tile.rows) << ceil_log2(ceil_div(problem.n, tile.tokens));
}

int tile_index(GemmKernel kernel, int tokens, int rows) {
  for (int i = 0; i < kTileCount; ++i) {
    if (kGemmTiles[i].kernel == kernel && kGemmTiles[i].tokens == tokens && kGemmTiles[i].rows == rows) return i;
  }
  throw std::logic_error(text("no GEMM tile of ", tokens, " tokens and ", rows, " rows"));
}

int default_tile(const Arch& arch, const GemmProblem& p) {
  const int tokens = 1 << ceil_log2(p.n);
  if (p.dot_only || !has_matrix(arch) || p.n <= 2) return tile_index(GemmKernel::kDot, std::min(tokens, 8), p.n <= 2 ? 2 : 4);
  return tile_index(GemmKernel::kMatrix, std::clamp(tokens, 8, 32), p.m >= 24 * arch.compute_units ? 32 : 16);
}

GemmChoice default_choice(const Arch& arch, const GemmProblem& p) {
  GemmChoice choice{default_tile(arch, p)};
  const GemmTile& tile = kGemmTiles[choice.tile];
  const int64_t teams = teams_of(tile, p), rounds = rounds_of(tile, arch, p);
  const int wanted_log2 = ceil_log2(ceil_div(arch.compute_units * 1024 / arch.wave, teams));
  choice.k_waves_log2 = std::min({wanted_log2, floor_log2(rounds), most_waves_log2(tile, arch)});
  return choice;
}

}  // namespace

std::optional<GemmPlan> plan_gemm(const Arch& arch, const GemmProblem& problem, const GemmChoice& choice) {
  if (choice.tile >= kTileCount || choice.slices_log2 > kMaxSlicesLog2) return std::nullopt;
  const GemmTile& tile = kGemmTiles[choice.tile];
  const int waves_log2 = choice.k_waves_log2 + choice.teams_log2;
  if (!runs_on(tile, arch) || waves_log2 > most_waves_log2(tile, arch)) return std::nullopt;
  if (problem.dot_only && tile.kernel != GemmKernel::kDot) return std::nullopt;
  if (teams_of(tile, problem) > kMaxBlocks) return std::nullopt;
  const int slices = 1 << choice.slices_log2;
  const Geometry geometry{ceil_div(teams_of(tile, problem), 1 << choice.teams_log2), slices, arch.wave << waves_log2,
                          lds_per_wave(tile) << waves_log2};
  return GemmPlan{choice, ceil_log2(ceil_div(problem.n, tile.tokens)), geometry,
                  slices > 1 ? int64_t{slices} * problem.n * problem.m : 0};
}

GemmPlan plan_gemm(const Arch& arch, const GemmProblem& problem) {
  return plan_gemm(arch, problem, default_choice(arch, problem)).value();
}

std::vector<GemmPlan> gemm_candidates(const Arch& arch, const GemmProblem& problem) {
  std::vector<GemmPlan> plans{plan_gemm(arch, problem)};
  const int64_t default_code = plans[0].choice.code();
  for (int index = 0; index < kTileCount; ++index) {
    const GemmTile& tile = kGemmTiles[index];
    const bool is_dot = tile.kernel == GemmKernel::kDot;
    if (tile.tokens != std::clamp(1 << ceil_log2(problem.n), is_dot ? 1 : 8, is_dot ? 8 : 32)) continue;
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

std::string gemm_kernel_name(const GemmTile& tile, DType dtype) {
  return template_name(tile.kernel == GemmKernel::kDot ? "dot_gemm" : "matrix_gemm", dtype, tile.tokens, tile.rows,
                       tile.depth);
}

std::vector<KernelDemand> gemm_demands(const Arch& arch) {
  std::vector<KernelDemand> demands{{"sum_slices", plan_sum_slices(1, 1).threads, 0}};
  for (const GemmTile& tile : kGemmTiles) {
    if (!runs_on(tile, arch)) continue;
    const int waves_log2 = most_waves_log2(tile, arch);
    for (const DType dtype : {DType::kF16, DType::kBf16}) {
      demands.push_back({gemm_kernel_name(tile, dtype), arch.wave << waves_log2, lds_per_wave(tile) << waves_log2});
    }
  }
  return demands;
}

}  // namespace vllm_rocm
