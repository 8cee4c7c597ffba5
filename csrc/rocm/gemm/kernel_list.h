// Every GEMM kernel that is compiled. The formats' files list the tiles, and this says where each runs.
#pragma once

#include "gemm/formats/list.h"

namespace vllm_rocm {

inline constexpr auto kGemmTiles = Formats::tiles();

inline constexpr DType kGemmDtypes[] = {DType::kF16, DType::kBf16, DType::kE4m3fn, DType::kE4m3fnuz};

// The row that equals `tile`, with the fields that the name leaves out.
constexpr GemmTile listed(const GemmTile& tile) { return kGemmTiles[index_of(kGemmTiles, tile)]; }

constexpr bool tile_runs_on(const GemmTile& tile, const Simd& simd) {
  if (tile.is_dot()) {
    return true;
  }
  if (tile.loop == MainLoop::kDotTiled) {
    return !simd.has_matrix() || simd.stands_in;
  }
  if (!simd.has_matrix()) {
    return false;
  }
  if (tile.is_tiled()) {
    // The fewer the lane groups, the more registers the operands and a stage of dense weights take.
    const int room = simd.registers * simd.k_groups;
    return tile.tokens <= (room >= 1024 ? 128 : room >= 512 || tile.format.has_groups ? 96 : 64);
  }
  // The fewer the lane groups, the more registers an operand takes. The largest tile would then spill.
  if (tile.tokens * tile.rows > 1024 && simd.registers * simd.k_groups < 1024) {
    return false;
  }
  if (tile.loop == MainLoop::kColumns) {
    return simd.k_groups > 1;
  }
  if (tile.loop == MainLoop::kExchange) {
    return simd.k_groups == tile.words;
  }
  // One load in each lane must make up at least one operand. A double load, or a step of one group, must make just one.
  const int step = 32 * tile.words / (tile.format.weight_bits ? tile.format.weight_bits : 4) * simd.k_groups;
  return tile.words > 4 || tile.format.group_size ? step == 32 : step >= 32;
}

// The depth at which a tile keeps enough loads in flight on this arch, and no more than its registers can hold.
constexpr int pipeline_depth(const GemmTile& tile, const Simd& simd) {
  if (tile.is_dot() || tile.is_tiled()) {
    return tile.depth;
  }
  // With a single lane group, a lane holds twice as much of a dense operand as the list assumes.
  if (!tile.format.has_groups) {
    return simd.k_groups == 1 ? tile.depth / 2 : tile.depth;
  }
  // A lane makes one load a step for each row that it holds. Only a narrow X leaves registers for more than two.
  const int loads_per_step = tile.rows / 16 * simd.rows_per_lane;
  const int wanted_loads = tile.tokens <= 8 ? simd.loads_in_flight : 2;
  return tile.depth * std::max(1, wanted_loads / loads_per_step);
}

// Up to this many tokens, scales multiply fp32 sums. Only above it may a weight be rounded to the dtype of X.
inline constexpr int kMaxSkinnyTokens = 32;

// A tiled kernel's workgroup has this many waves, and multiplies its tokens in chunks of this many.
inline constexpr int kTiledWaves = 4;
inline constexpr int kTiledTokenChunk = 32;

// How a tiled kernel keeps X in LDS.
struct TiledLayout {
  int stage_k;
  int pitch;    // In bytes.
  int buffers;  // Where copies pass through registers, those are the second.
};

constexpr TiledLayout tiled_layout(const GemmTile& tile, const Simd& simd) {
  if (tile.loop == MainLoop::kDotTiled) {
    return {simd.wave, 2 * simd.wave, 1};  // One vector for each thread to copy.
  }
  const int stage_k = 32 * std::max(simd.k_groups, 2);  // At least one 16-byte load of 4-bit weights in each lane.
  return simd.lds_path == LdsPath::kAsync ? TiledLayout{stage_k, 2 * stage_k, 2}
                                          : TiledLayout{stage_k, 2 * stage_k + simd.row_pad, 1};
}

// Floats between two tokens of a wave's sums in LDS. The padding spreads a matrix tile's stores over the banks.
constexpr int partial_pitch(int rows) { return rows < 16 ? rows : rows + 4; }

// One launch takes up to this many weights that share their X, such as q, k and v.
inline constexpr int kMaxParts = 3;

// Every workgroup normalises all of X for itself and keeps it in LDS, where this many elements take 32 KB.
inline constexpr int kMaxNormedElements = 16384;
inline constexpr int kMaxNormedTokens = 32;
inline constexpr int kMaxNormedWaves = 16;

// In LDS, a row of X is followed by one sum of squares for each wave, by its rstd, and by padding that spreads rows
// over the banks.
constexpr int normed_pitch(int k) { return 2 * k + 4 * kMaxNormedWaves + 16; }

// A head's k is short, so each wave of gemm_by_head is a team.
inline constexpr int kByHeadThreads = 128;

constexpr GemmTile by_head_tile(const Simd& simd) {
  return simd.has_matrix() ? GemmTile{kDense, MainLoop::kMatrix, 8, 16, 4} : GemmTile{kDense, MainLoop::kDot, 4, 4, 1};
}

// LLGemm1_kernel has an instance for each of these rows a workgroup.
inline constexpr int kLlmm1Rows[] = {2, 4, 8, 16};
inline constexpr int kLlmm1MaxThreads = 1024;
inline constexpr int kLlmm1LanesPerRow = 16;  // In its second stage.

inline constexpr int kReduceSplitKThreads = 128;
inline constexpr int kReduceSplitKRows = 4;
inline constexpr int kDequantizeThreads = 128;
inline constexpr int kDequantizeRows = 4;

}  // namespace vllm_rocm
