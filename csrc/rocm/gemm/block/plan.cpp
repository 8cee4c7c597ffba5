#include "gemm/block/plan.h"

namespace vllm_rocm {

int span_of(const GemmProblem& p) {
  if (p.op().format.is_two_level) {
    return kStepColumns;
  }
  const bool loads_chunks = !p.op().format.is_row_major || (p.k % kChunkColumns == 0 && p.w_alignment == 16);
  const int64_t group_size = p.group_size == p.k && !p.op().format.group_size ? kStepColumns : p.group_size;
  if (!loads_chunks || group_size < kChunkColumns) {
    return kVectorColumns;
  }
  return group_size < kStepColumns ? kChunkColumns : kStepColumns;
}

int block_rows_of(const GemmTile& tile, const GemmProblem& p) {
  return tile.rows >> (p.gated && !p.gates_by_team) >> p.splits_row_tiles;
}

int64_t row_blocks_of(const GemmTile& tile, const GemmProblem& p) {
  const int rows = block_rows_of(tile, p);
  if (p.gated || !p.part_rows[0]) {
    return ceil_div(p.m >> p.gated, rows);
  }
  int64_t blocks = 0;
  for (const int64_t part : p.part_rows) {
    blocks += ceil_div(part, rows);
  }
  return blocks;
}

int64_t dense_blocks_of(const GemmProblem& p) {
  int64_t blocks = 0;
  for (const int64_t part : p.dense_rows) {
    blocks += ceil_div(part, kFewRows) * p.n;
  }
  return blocks;
}

int max_block_waves(const GemmTile& tile, const Arch& arch) {
  const int room = arch.lds_bytes - block_lds_for_tokens(tile);
  return std::min(tile.max_threads / arch.wave, room / block_lds_per_wave(tile, arch));
}

std::optional<GemmPlan> plan_block(const Arch& arch, const GemmProblem& p, const GemmChoice& choice, int teams) {
  const GemmTile& tile = kGemmTiles[choice.tile];
  const int64_t waves = int64_t{choice.waves} * teams << p.gates_by_team;
  const bool has_other_counts = choice.k_waves_log2 || choice.teams_log2 || choice.splits_log2;
  if (has_other_counts || waves < 1 || waves > max_block_waves(tile, arch)) {
    return std::nullopt;
  }
  const int token_tiles_log2 = ceil_log2(ceil_div(p.n, tile.tokens));
  const Geometry geometry{(row_blocks_of(tile, p) << token_tiles_log2) + dense_blocks_of(p), 1,
                          static_cast<int>(waves) * arch.wave,
                          static_cast<int>(waves) * block_lds_per_wave(tile, arch) + block_lds_for_tokens(tile)};
  if (geometry.blocks > kMaxBlocks) {
    return std::nullopt;
  }
  return GemmPlan{choice, token_tiles_log2, geometry, 0, 0};
}

}  // namespace vllm_rocm
