// Every GEMM kernel that is compiled. The formats' files list the tiles, and this says where each runs.
#pragma once

#include "gemm/formats/list.h"

namespace vllm_rocm {

inline constexpr auto kGemmTiles = joined(Formats::kTiles, VllmInt4Format::kTiles, TwoLevelFormat::kTiles);

inline constexpr DType kGemmDtypes[] = {DType::kF16, DType::kBf16, DType::kE4m3fn, DType::kE4m3fnuz};

// The row that equals `tile`, with the fields that the name leaves out.
constexpr GemmTile listed(const GemmTile& tile) { return kGemmTiles[index_of(kGemmTiles, tile)]; }

constexpr bool tile_runs_on(const GemmTile& tile, const Simd& simd) {
  const bool has_dot_kernels = !simd.has_matrix() || simd.stands_in;
  if (tile.is_dot()) {
    // A matrix unit takes over from a few tokens, unless a scale covers less than its instruction sums.
    // vLLM's op is never tuned, so it has no tile that the rules would not choose.
    // Nor have the two-level types, whose kernels are large.
    const bool is_for_tuning = simd.separate_matrix_unit;
    const bool may_win = tile.tokens <= 2 && !(is_for_tuning && (tile.format.is_row_major || tile.format.is_two_level));
    return has_dot_kernels || !tile.is_block() || may_win || tile.span < kChunkColumns;
  }
  if (tile.loop == MainLoop::kDotTiled) {
    return has_dot_kernels;
  }
  if (!simd.has_matrix()) {
    return false;
  }
  // The fewer the lane groups, the more registers an operand takes.
  const int room = simd.registers * simd.k_groups;
  if (tile.is_tiled()) {
    const int most = room >= 1024 ? 128 : room >= 512 || tile.format.is_quantized() ? 96 : 64;
    return tile.tokens <= most && (!tile.format.is_two_level || tile.tokens == 64 || tile.tokens == most);
  }
  if (tile.stages_x()) {
    return simd.separate_matrix_unit;
  }
  return tile.tokens * tile.rows <= 1024 || (room >= 1024 && tile.format.weight_bits <= 2 * simd.k_groups);
}

// The depth at which a tile keeps enough loads in flight on this arch, and no more than its registers can hold.
constexpr int pipeline_depth(const GemmTile& tile, const Simd& simd) {
  if (tile.is_block()) {
    if (tile.stages_x()) {
      return simd.wave / kStepVectors;  // A wave stages a step for every 16 lanes.
    }
    // The fewer the lane groups, the more loads a step takes.
    const int loads = tile.rows / kTileRows * simd.rows_per_lane * tile.format.weight_bits / simd.k_groups;
    return std::max({tile.depth * simd.k_groups * simd.wave / 128, simd.loads_in_flight / loads, 1});
  }
  // With a single lane group, a lane holds twice as much of a dense operand as the list assumes.
  return tile.loop == MainLoop::kMatrix && simd.k_groups == 1 ? tile.depth / 2 : tile.depth;
}

// Up to this many tokens, a weight keeps its range. Only above it may a weight be rounded to the dtype of X.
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

// Bytes between two staged blocks of the block GEMM's X. A vector of zeros and the block's power of two follow it.
inline constexpr int kStagedPitch = 2 * kStepColumns + 48;

// The threads of a block kernel that fit on a compute unit with 64 Ki registers. Those that hold few weights are many.
constexpr int resident_threads(const GemmTile& tile) {
  const int steps = tile.stages_x() ? 2 : tile.depth;
  if (tile.tokens > 8 || tile.is_dot() || tile.rows * steps * tile.format.weight_bits > 128) {
    return tile.max_threads;
  }
  return tile.stages_x() || (tile.rows > kTileRows && tile.span < kStepColumns) ? 768 : 1024;
}

// One token leaves a matrix instruction's other columns free, so each chunk of a step can have its own.
constexpr bool has_a_column_for_each_chunk(const GemmTile& tile) {
  return tile.loop == MainLoop::kMatrix && tile.tokens == 1 && tile.span == kChunkColumns;
}

// Lane groups leave their sums apart, since a wide wave could only add them through LDS anyway.
constexpr int block_sum_parts(const GemmTile& tile, const Simd& simd) {
  return tile.is_dot() ? simd.wave / kTileRows : has_a_column_for_each_chunk(tile) ? simd.k_groups : 1;
}

constexpr int staged_pitch(const GemmTile& tile) {
  return tile.format.is_two_level ? 16 * kPreparedVectors : kStagedPitch;
}

constexpr int block_lds_per_wave(const GemmTile& tile, const Simd& simd) {
  const int sums = 4 * block_sum_parts(tile, simd) * partial_pitch(tile.rows);
  return tile.tokens * std::max(tile.stages_x() ? pipeline_depth(tile, simd) * staged_pitch(tile) : 0, sums);
}

// After the waves' own memory: an expert's pairs, or each token's rstd.
constexpr int block_lds_for_tokens(const GemmTile& tile) { return 8 * tile.tokens; }

// A norm's weight is made this much smaller where rstd is applied later, so that no finite X overflows before that.
inline constexpr float kNormHeadroom = 0x1p16f;

// A norm that is split between two products has a multiple of so many columns.
inline constexpr int kSplitNormColumns = 4 * kTileRows;

// One launch takes up to this many weights that share their X, such as q, k and v.
inline constexpr int kMaxParts = 4;

// So many of a quantized launch's weights may be dense, with up to so many rows each. A workgroup takes a few.
inline constexpr int kMaxDenseParts = 2;
inline constexpr int kMaxDensePartRows = 256;
inline constexpr int kFewRows = 4;

// For a dense weight, every workgroup normalises all of X for itself and keeps it in LDS, where this many elements take
// 32 KB.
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

inline constexpr int kJoinThreads = 256;
inline constexpr int kReduceSplitKThreads = 128;
inline constexpr int kReduceSplitKRows = 4;
inline constexpr int kDequantizeSteps = 4;
inline constexpr int kDequantizeThreads = 4 * kTileRows * kDequantizeSteps;

}  // namespace vllm_rocm
