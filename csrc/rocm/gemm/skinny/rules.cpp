// The default tile and split for a skinny GEMM. The rules were fitted on an H100, in terms of the arch table's numbers.
//
// Most of them read the 16 x 32 tiles of Y for each compute unit. With up to four, every workgroup should be resident
// at once, because a second batch of them would leave the card half empty. With many, short-lived workgroups balance
// the card best.
#include <tuple>

#include "gemm/plan.h"

namespace vllm_rocm {
namespace {

constexpr int kNormedThreads = 256;  // In a workgroup with the RMSNorm prologue.

// A tile, and the threads that should split its k between them.
struct TileAndThreads {
  GemmTile tile;
  int k_threads;
};

int tile_tokens(const GemmProblem& p, int min_tokens, int max_tokens) {
  return std::clamp(1 << ceil_log2(p.n), min_tokens, max_tokens);
}

double tiles_per_cu(const Arch& arch, const GemmProblem& p) {
  return static_cast<double>(ceil_div(p.m, 16) * ceil_div(p.n, 32)) / arch.compute_units;
}

// Many short-lived workgroups keep memory busiest, so a wave gets one iteration, or two once the card is full.
TileAndThreads dense_dot_rule(const Arch& arch, const GemmProblem& p) {
  constexpr int64_t kThreadsThatFillACu = 2048;
  const int tokens = tile_tokens(p, 1, 8);
  const GemmTile tile{kDense, MainLoop::kDot, tokens, tokens <= 2 ? 2 : 4, tokens <= 2 ? 2 : 1};
  const int64_t iterations = k_iterations(tile, arch, p);
  const bool fills_card = output_tiles(tile, p) * iterations * arch.wave > kThreadsThatFillACu * arch.compute_units;
  const int64_t wanted_waves = fills_card ? ceil_div(iterations, 2) : iterations;
  int waves = 1 << std::min(ceil_log2(wanted_waves), floor_log2(512 / arch.wave));
  // When the iterations don't divide evenly, the waves that have finished keep their slots while the rest work.
  const bool uneven = iterations > waves && 4 * iterations < 3 * ceil_div(iterations, waves) * waves;
  if (fills_card && uneven) {
    waves /= 2;
  }
  return {tile, std::max(waves, 1) * arch.wave};
}

TileAndThreads dense_matrix_rule(const Arch& arch, const GemmProblem& p) {
  const double tiles = tiles_per_cu(arch, p);
  const auto choose = [&](int rows, int depth, int k_threads) {
    return TileAndThreads{{kDense, MainLoop::kMatrix, tile_tokens(p, 8, 32), rows, depth}, k_threads};
  };
  const int k_threads = tiles <= 1 || tiles >= 12 ? 512 : 256;
  if (p.n <= 8) {
    const bool is_small = tiles <= 1 && p.k < 2048;
    return choose(16, is_small ? 2 : 4, k_threads);
  }
  if (tiles > 4 && tiles <= 8) {
    // At half the size, all the workgroups are still resident.
    return choose(p.n <= 16 ? 16 : 32, 2, 128);
  }
  if (p.n <= 16) {
    const bool shallow = tiles <= 1 || (tiles > 2 && tiles <= 4);
    return choose(16, shallow ? 2 : 4, k_threads);
  }
  if (tiles > 1 && tiles <= 1.5) {
    // One workgroup for each CU, where with 16 rows some would have had two.
    return choose(32, 2, 512);
  }
  if (tiles <= 2) {
    return choose(16, 2, k_threads);
  }
  // With one or two waves in each, up to 16 workgroups are resident at once.
  const bool resident_if_narrow = tiles > 8 && tiles < 16;
  return choose(32, 2, resident_if_narrow ? 64 : 256);
}

TileAndThreads dense_rule(const Arch& arch, const GemmProblem& p) {
  const bool needs_dot = p.op().dot_only || is_fp8(p.dtype) || !arch.has_matrix();
  return needs_dot || p.n <= arch.max_dot_tokens ? dense_dot_rule(arch, p) : dense_matrix_rule(arch, p);
}

// Only a few tiles have a variant's kernel. This takes the nearest to what the plain rule wants.
GemmTile variant_tile(const GemmTile& goal, const Arch& arch, const GemmProblem& p) {
  const auto distance = [&](const GemmTile& tile) {
    return std::tuple(!tile_supports(tile, arch, p), tile.loop != goal.loop, std::abs(tile.tokens - goal.tokens),
                      std::abs(tile.rows - goal.rows));
  };
  return *std::ranges::min_element(kGemmTiles, {}, distance);
}

// A workgroup reads little of W until it has normalised X. So all should be resident and pay for that at once, unless
// the norm is cheap beside the weights, as with one token.
TileAndThreads normed_rule(const Arch& arch, const GemmProblem& p) {
  GemmProblem plain = p;
  plain.normed = false;
  plain.n = std::min<int64_t>(p.n, 8);
  const TileAndThreads wanted = dense_rule(arch, plain);
  const GemmTile tile = variant_tile(wanted.tile, arch, p);
  if (p.n == 1 && tile.is_dot()) {
    return {tile, std::min(wanted.k_threads, kNormedThreads / 2)};
  }
  return {tile, std::min(threads_if_all_resident(tile, arch, p), kNormedThreads)};
}

// The gate's team and up's share a workgroup. Where the teams don't fit, each gets fewer waves.
GemmChoice with_teams(GemmChoice choice, int teams_log2, const Arch& arch, const GemmProblem& p) {
  const int waves_log2 = max_waves_log2(kGemmTiles[choice.tile], arch);
  choice.teams_log2 = std::clamp<int>(teams_log2, p.gated, waves_log2);
  choice.k_waves_log2 = std::min(choice.k_waves_log2, waves_log2 - choice.teams_log2);
  return choice;
}

// Teams share the norm's work, for as long as a CU still gets 1.4 workgroups on average. Fewer spread unevenly.
GemmChoice with_shared_norm(GemmChoice choice, const Arch& arch, const GemmProblem& p) {
  const int64_t tiles = output_tiles(kGemmTiles[choice.tile], p);
  const int spare_waves_log2 = floor_log2(kNormedThreads / arch.wave) - choice.k_waves_log2;
  const int64_t most_teams = 5 * tiles / (7 * arch.compute_units);
  return with_teams(choice, std::min(spare_waves_log2, floor_log2(most_teams)), arch, p);
}

}  // namespace

int threads_if_all_resident(const GemmTile& tile, const Arch& arch, const GemmProblem& p) {
  const int64_t resident_threads = int64_t{arch.resident_waves} * arch.wave * arch.compute_units;
  return 1 << floor_log2(std::min<int64_t>(resident_threads / output_tiles(tile, p), 512));
}

GemmChoice skinny_choice(const Arch& arch, const GemmProblem& p) {
  TileAndThreads rule = p.normed ? normed_rule(arch, p) : dense_rule(arch, p);
  if (p.of_experts) {
    rule.tile = variant_tile(rule.tile, arch, p);
  }
  if (!contains(kGemmTiles, rule.tile)) {
    throw std::logic_error("a rule names a GEMM tile that is not in the list");
  }
  GemmChoice choice{static_cast<int>(index_of(kGemmTiles, rule.tile))};
  const GemmTile& tile = kGemmTiles[choice.tile];
  const int64_t tiles = output_tiles(tile, p);
  const int64_t iterations = k_iterations(tile, arch, p);
  const int waves_log2 = max_waves_log2(tile, arch);
  choice.k_waves_log2 = std::min({ceil_log2(ceil_div(rule.k_threads, arch.wave)), ceil_log2(iterations), waves_log2});
  if (p.normed) {
    return with_shared_norm(choice, arch, p);
  }

  // A second launch costs as much as a few iterations, so split-K pays only when most of the card would idle for
  // longer.
  const int64_t iterations_per_wave = iterations >> choice.k_waves_log2;
  if (!is_fused(p) && 3 * tiles <= arch.compute_units && iterations_per_wave >= 3) {
    choice.splits_log2 = std::min({floor_log2(arch.compute_units / tiles), ceil_log2(iterations_per_wave), 5});
  }
  // Workgroups of a single wave would reach the limit on workgroups before they filled a CU.
  const int missing_waves_log2 = std::min(ceil_log2(128 / arch.wave), waves_log2) - choice.k_waves_log2;
  choice.teams_log2 = std::clamp(floor_log2(tiles / arch.compute_units), 0, std::max(missing_waves_log2, 0));
  return with_teams(choice, choice.teams_log2, arch, p);
}

}  // namespace vllm_rocm
