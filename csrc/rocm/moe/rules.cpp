// The default tiles of a mixture of experts. The ids are taken to be spread evenly, and a skinny tile follows the dense
// GEMM's rules for as many rows as the chosen experts have.
#include <cmath>

#include "moe/plan.h"

namespace vllm_rocm {
namespace {

constexpr int kMostSkinnyTokens = 16;

double pairs_per_expert(const MoeProblem& p) { return static_cast<double>(p.pairs()) / p.experts; }

// The tile with the most tokens that an expert mostly fills, or else the one with the fewest.
std::optional<GemmChoice> tiled_choice(const Arch& arch, const MoeProblem& p, GemmProblem product) {
  const MainLoop loop = arch.has_matrix() ? MainLoop::kTiled : MainLoop::kDotTiled;
  product.of_experts = true;
  std::optional<GemmChoice> choice;
  for (int index = 0; index < std::ssize(kGemmTiles); ++index) {
    const GemmTile& tile = kGemmTiles[index];
    const bool is_filled = 2 * pairs_per_expert(p) > tile.tokens;
    if (tile.loop == loop && tile_supports(tile, arch, product) && (!choice || is_filled)) {
      choice = GemmChoice{index};
    }
  }
  return choice;
}

// A matrix instruction's spare columns are free, and each token of the dot loop costs as much as the first.
int64_t skinny_tokens(const Arch& arch, const MoeProblem& p) {
  const double sharing = pairs_per_expert(p);
  const int wanted = arch.has_matrix() ? (sharing > 4 ? kMostSkinnyTokens : 8) : (sharing > 1 ? 4 : 2);
  return std::min<int64_t>(p.tokens(), wanted);
}

GemmChoice product_choice(const Arch& arch, const MoeProblem& p, GemmProblem product, bool gated) {
  const int64_t tokens = skinny_tokens(arch, p);
  // A skinny kernel reads an expert again for each tile of its pairs.
  const bool rereads = pairs_per_expert(p) > (arch.has_matrix() ? 0.75 * kMostSkinnyTokens : 2.0 * tokens);
  if (const auto tiled = tiled_choice(arch, p, product); tiled && rereads && p.may_round_weights) {
    return *tiled;
  }
  const double chosen_experts = p.experts * -std::expm1(-pairs_per_expert(p));
  const int64_t tiles = p.tokens() == 1 ? p.top_k : std::max<int64_t>(std::ceil(chosen_experts), p.pairs() / tokens);
  product.n = tokens;
  product.m = std::min(product.m * tiles, kMaxExtent);
  product.gated = gated;
  product.of_experts = true;
  return skinny_choice(arch, product);
}

// Summing in down saves a launch, but leaves one workgroup for each tile of rows. They must still fill the card evenly.
bool should_sum_in_down(const Arch& arch, const MoeProblem& p, const GemmTile& tile) {
  constexpr int64_t kWeightsWorthALaunch = 1 << 22;
  if (p.tokens() > 1 || ceil_log2(p.top_k) > max_waves_log2(tile, arch)) {
    return false;
  }
  const int64_t workgroups = ceil_div(p.down.m, tile.rows);
  const int64_t places = ceil_div(workgroups, arch.compute_units) * arch.compute_units;
  return 4 * workgroups >= 3 * places || p.top_k * p.down.m * p.down.k <= kWeightsWorthALaunch;
}

}  // namespace

MoeChoice default_choice(const Arch& arch, const MoeProblem& p) {
  MoeChoice choice{product_choice(arch, p, p.gate_up, true), product_choice(arch, p, p.down, false)};
  GemmChoice& down = choice.down;
  const GemmTile& tile = kGemmTiles[down.tile];
  choice.down_sums = should_sum_in_down(arch, p, tile);
  if (choice.down_sums) {
    down.teams_log2 = ceil_log2(p.top_k);
    down.k_waves_log2 = std::min(down.k_waves_log2, max_waves_log2(tile, arch) - down.teams_log2);
  }
  return choice;
}

}  // namespace vllm_rocm
