// Chooses the block GEMM's tile and waves by a cost model. It was fitted on an H100, in terms of the arch table's
// numbers.
#include <cmath>

#include "gemm/block/plan.h"

namespace vllm_rocm {
namespace {

// Costs are counted in the bytes of W that one compute unit could have read instead.
constexpr double kWorkgroupLatency = 265000;  // From its start to its first load, and from its last sum to its store.
constexpr double kWaveLatency = 1400;         // What each of its waves adds to that.
constexpr double kIterationLatency = 1000;
constexpr double kWaveSlowness = 12;  // One wave takes so much longer over its bytes than a compute unit would.
constexpr double kWaveStart = 150;
constexpr double kXByte = 0.04;  // X comes from the cache.

// Neighbouring waves read neighbouring bytes of a row-major weight. With fewer, the runs are too short for the memory.
constexpr int kRowMajorWaves = 4;

// The busiest compute unit is bound by its work, or by the waits of the batches in which its workgroups are resident.
double cost_of(const GemmTile& tile, int waves, int teams, int64_t workgroups, const Arch& arch, const GemmProblem& p) {
  const int64_t iterations = k_iterations(tile, arch, p);
  const double column = tile.rows * p.op().format.weight_bits / 8 + kXByte * 2 * std::max(tile.tokens, 8);
  const double iteration = k_per_iteration(tile, arch, p.dtype) * column;
  const int64_t own = ceil_div(workgroups, arch.compute_units);
  const int resident = std::max(1, arch.resident_waves * resident_threads(tile) / 512 / (waves * teams));
  const double wait = ceil_div(iterations, waves) * (kIterationLatency + kWaveSlowness * iteration);
  const double work = own * teams * (iterations * iteration + waves * kWaveStart);
  return std::hypot(work, ceil_div(own, resident) * (kWorkgroupLatency + waves * teams * kWaveLatency + wait));
}

// Where the matrix instructions take the vector ALU's cycles, dot2 does a token or two in fewer.
bool prefers_dot(const Arch& arch, const GemmProblem& p) {
  return !arch.has_matrix() || span_of(p) < kChunkColumns || (!arch.separate_matrix_unit && p.n <= arch.max_dot_tokens);
}

// Where subnormals are flushed, fp8 takes more decoding. One row tile then can't also pay for staging X.
bool is_bound_by_decoding(const GemmTile& tile, const Arch& arch) {
  return arch.flushes_subnormals && tile.stages_x() && tile.rows == kTileRows && tile.format == kFp8;
}

// Of the loop's tiles, the fewest tokens that hold so many, or else the most.
int tile_tokens(MainLoop loop, int64_t tokens, const Arch& arch, const GemmProblem& p) {
  int best = 0;
  for (const GemmTile& tile : kGemmTiles) {
    const bool is_nearer = best < tokens ? tile.tokens > best : tile.tokens >= tokens && tile.tokens < best;
    if (tile.loop == loop && is_nearer && tile_supports(tile, arch, p)) {
      best = tile.tokens;
    }
  }
  return best;
}

}  // namespace

bool prefers_staged_x(const Arch& arch, const GemmProblem& p) { return p.n == 1 || prefers_dot(arch, p); }

std::vector<GemmChoice> block_choices(const Arch& arch, const GemmProblem& p, int64_t copies, int teams) {
  const MainLoop usual_loop = prefers_dot(arch, p) ? MainLoop::kDot : MainLoop::kMatrix;
  // Where bf16 has arithmetic, 4-bit codes decode to it as cheaply as to fp16. Only a norm is then worth staging.
  const bool decodes_to_bf16 = arch.bf16_arithmetic && kernels_of(p.op().format).weight_bits <= 4;
  const bool skips_staging = decodes_to_bf16 && usual_loop == MainLoop::kMatrix && !p.normed;
  const int usual_tokens = tile_tokens(usual_loop, skips_staging ? std::max<int64_t>(p.n, 2) : p.n, arch, p);
  const int dot_tokens = tile_tokens(MainLoop::kDot, p.n, arch, p);
  const int matrix_tokens = tile_tokens(MainLoop::kMatrix, p.n, arch, p);
  std::vector<std::pair<std::pair<bool, double>, GemmChoice>> ranked;
  for (int index = 0; index < std::ssize(kGemmTiles); ++index) {
    const GemmTile& tile = kGemmTiles[index];
    const bool is_usual = tile.loop == usual_loop && tile.tokens == usual_tokens && !is_bound_by_decoding(tile, arch);
    const bool is_near = tile.is_dot() ? tile.tokens == dot_tokens
                                       : 2 * tile.tokens >= matrix_tokens && tile.tokens <= std::max(matrix_tokens, 8);
    if (!tile.is_block() || !(is_usual || is_near) || !tile_supports(tile, arch, p)) {
      continue;
    }
    const int64_t iterations = k_iterations(tile, arch, p);
    // More waves that leave the busiest as many iterations gain nothing.
    for (int waves = 1; waves <= iterations; ++waves) {
      const auto plan = plan_block(arch, p, {.tile = index, .waves = waves}, teams);
      if (!plan) {
        break;
      }
      if (waves == 1 || ceil_div(iterations, waves) < ceil_div(iterations, waves - 1)) {
        const double cost = cost_of(tile, waves, teams << p.gates_by_team, plan->geometry.blocks * copies, arch, p);
        const bool is_scattered =
            tile.format.is_row_major && ceil_div(iterations, waves) > ceil_div(iterations, kRowMajorWaves);
        ranked.push_back({{!is_usual || is_scattered, cost}, plan->choice});
      }
    }
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& each) { return each.first; });
  std::vector<GemmChoice> choices;
  for (const auto& [rank, choice] : ranked) {
    choices.push_back(choice);
  }
  return choices;
}

}  // namespace vllm_rocm
