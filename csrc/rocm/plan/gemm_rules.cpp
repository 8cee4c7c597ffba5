// The default tile and split for a GEMM: rules of the shape and of the card's size, fitted on an H100.
#include <tuple>

#include "plan/gemm.h"

namespace vllm_rocm {
namespace {

// A tile, and the threads that should share its k.
struct Pick {
  GemmTile tile;
  int k_threads;
};

int tokens_for(int n, int least, int most) { return std::clamp(1 << ceil_log2(n), least, most); }

// Many short-lived workgroups keep memory busiest, so a wave gets one round, or two once the card is full.
Pick pick_dot(const GemmTile& tile, const Arch& arch, const GemmProblem& p) {
  const int64_t rounds = rounds_of(tile, arch, p);
  const bool fills_card = teams_of(tile, p) * rounds * arch.wave > 2048 * int64_t{arch.compute_units};
  int waves = 1 << std::min(ceil_log2(fills_card ? ceil_div(rounds, 2) : rounds), floor_log2(512 / arch.wave));
  // When the rounds don't share out evenly, waves that have finished hold their place while the rest work.
  if (fills_card && rounds > waves && 4 * rounds < 3 * ceil_div(rounds, waves) * waves) waves /= 2;
  return {tile, std::max(waves, 1) * arch.wave};
}

// Matrix tiles for each compute unit. Up to four, every workgroup should be resident at once, because a second wave of
// them would leave the card half empty. With many, short-lived workgroups balance it best.
double load_of(const Arch& arch, const GemmProblem& p) {
  return static_cast<double>(ceil_div(p.m, 16) * ceil_div(p.n, 32)) / arch.compute_units;
}

Pick pick_dense(const Arch& arch, const GemmProblem& p) {
  // gfx1250 has no dot2, so its matrix unit is the cheaper way even for one token.
  const bool dot_is_cheap = arch.dot2_f16 || is_nvidia(arch);
  if (p.dot_only || is_fp8(p.dtype) || !has_matrix(arch) || (p.n <= 2 && dot_is_cheap)) {
    const int tokens = tokens_for(p.n, 1, 8);
    const GemmTile tile{GemmKernel::kDot, tokens, tokens <= 2 ? 2 : 4, tokens <= 2 ? 2 : 1};
    return pick_dot(tile, arch, p);
  }
  const double load = load_of(arch, p);
  const auto matrix = [&](int rows, int depth, int k_threads) {
    return Pick{{GemmKernel::kMatrix, tokens_for(p.n, 8, 32), rows, depth}, k_threads};
  };
  const int k_threads = load <= 1 || load >= 12 ? 512 : 256;
  if (p.n <= 8) return matrix(16, load <= 1 && p.k < 2048 && is_nvidia(arch) ? 2 : 4, k_threads);
  if (load > 4 && load <= 8) return matrix(p.n <= 16 ? 16 : 32, 2, 128);  // All still resident, at half the size.
  if (p.n <= 16) return matrix(16, load <= 1 || (load > 2 && load <= 4) ? 2 : 4, k_threads);
  if (load > 1 && load <= 1.5) return matrix(32, 2, 512);  // One workgroup a unit, where some would have had two.
  if (load <= 2) return matrix(16, 2, k_threads);
  return matrix(32, 2, load > 8 && load < 16 ? 64 : 256);
}

// The widest load that the tile's kernel has for this group size and alignment, if it has one.
std::optional<GemmTile> widest(GemmKernel kernel, int tokens, int rows, const Arch& arch, const GemmProblem& p) {
  const GemmTile* best = nullptr;
  const auto distance = [&](const GemmTile& t) {
    return std::tuple(-t.words, t.tokens - tokens, std::abs(t.rows - rows));
  };
  for (const GemmTile& tile : kGemmTiles) {
    if (tile.kernel != kernel || tile.tokens < tokens || !serves(tile, arch, p)) continue;
    if (!best || distance(tile) < distance(*best)) best = &tile;
  }
  return best ? std::optional(*best) : std::nullopt;
}

// The int4 tile on the matrix unit, if there is one. Groups too small for a whole step have kernels of their own.
std::optional<GemmTile> int4_matrix_tile(const Arch& arch, const GemmProblem& p) {
  const double load = load_of(arch, p);
  const int tokens = tokens_for(p.n, 8, 32);
  // AMD needs 32 rows to keep four loads in flight. NVIDIA's lanes hold two rows, so there 16 will do where that shares
  // the rows out better: a tile for each unit, or three of the narrow ones.
  const int few_rows = is_nvidia(arch) && load <= 1 ? 16 : 32;
  const int narrow_rows = is_nvidia(arch) && load > 2 && load <= 3 ? 16 : few_rows;
  // Seven workgroups of the narrowest tile fit on a unit, which evens out a middling load.
  const bool middling = is_nvidia(arch) && load > 4 && load < 24;
  const int rows = tokens == 8 ? (middling ? 16 : narrow_rows) : tokens == 32 && load > 2 ? 64 : few_rows;
  const auto plain = widest(GemmKernel::kInt4Matrix, tokens, rows, arch, p);
  if (plain && plain->words == 4) return plain;

  // Columns are free while they fit one instruction: 8 on NVIDIA, 16 on AMD.
  const int free_tokens = is_nvidia(arch) ? 2 : 4;
  const auto columns = widest(GemmKernel::kInt4Columns, free_tokens, narrow_rows, arch, p);
  if (columns && p.n <= free_tokens) return columns;
  const auto exchange = widest(GemmKernel::kInt4Exchange, tokens, few_rows, arch, p);
  return exchange ? exchange : columns ? columns : plain;
}

Pick pick_int4(const Arch& arch, const GemmProblem& p) {
  const double load = load_of(arch, p);
  const auto tile = int4_matrix_tile(arch, p);
  // RDNA's matrix unit shares the vector unit, and dot2 does one or two tokens in fewer cycles. Elsewhere the dot
  // kernel wins only when there are too few rows to give every compute unit a matrix tile.
  const bool rdna = arch.name.starts_with("rdna");
  if (!tile || (p.n <= 2 && (rdna || (is_nvidia(arch) && p.n * load <= 1)))) {
    const bool few_rows = is_nvidia(arch) && load <= 1;
    const GemmTile dot = *widest(GemmKernel::kInt4Dot, tokens_for(p.n, 1, 4), few_rows ? 2 : 4, arch, p);
    const int64_t resident = (is_nvidia(arch) ? 512 : 1024) * arch.compute_units / teams_of(dot, p);
    return {dot, 1 << floor_log2(std::min<int64_t>(resident, 512))};
  }
  // As many threads as leave every workgroup resident at once. Small groups measured no gain below 128.
  const bool halves_again = load > 8 && k_tile_of(*tile, arch) >= 128 && (p.n > 16 || (p.n > 8 && load <= 12));
  return {*tile, load <= 2 ? 512 : load <= 4 ? 256 : halves_again ? 64 : 128};
}

}  // namespace

GemmChoice default_choice(const Arch& arch, const GemmProblem& p) {
  const Pick pick = p.group ? pick_int4(arch, p) : pick_dense(arch, p);
  GemmChoice choice{gemm_tile_index(pick.tile)};
  if (choice.tile < 0) throw std::logic_error("a rule names a GEMM tile that is not in the table");
  const GemmTile& tile = kGemmTiles[choice.tile];
  const int64_t teams = teams_of(tile, p), rounds = rounds_of(tile, arch, p);
  const int most = most_waves_log2(tile, arch);
  choice.k_waves_log2 = std::min({ceil_log2(ceil_div(pick.k_threads, arch.wave)), ceil_log2(rounds), most});

  // A second launch costs as much as a few rounds do, so k is sliced only when most of the card would idle for longer.
  const int64_t rounds_each = rounds >> choice.k_waves_log2;
  if (3 * teams <= arch.compute_units && rounds_each >= 3) {
    choice.slices_log2 = std::min({floor_log2(arch.compute_units / teams), ceil_log2(rounds_each), 5});
  }
  // Workgroups of a single wave would reach the limit on workgroups before they filled a unit.
  const int small_by = std::min(ceil_log2(128 / arch.wave), most) - choice.k_waves_log2;
  choice.teams_log2 = std::clamp(floor_log2(teams / arch.compute_units), 0, std::max(small_by, 0));
  return choice;
}

}  // namespace vllm_rocm
