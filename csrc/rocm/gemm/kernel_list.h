// Every GEMM kernel that is compiled.
#pragma once

#include "platform/kernel_list.h"

namespace vllm_rocm {

// What the host knows of a weight format. Its device code is a type in formats/.
struct WeightFormat {
  std::string_view prefix;  // Of its kernels' names.
  int weight_bits;          // Zero when W has the dtype of X.
  bool has_groups;          // Each group of a row has a scale of its own.
  int group_size = 0;       // Zero when it varies.

  constexpr bool operator==(const WeightFormat&) const = default;
};

inline constexpr WeightFormat kDense{"", 0, false};
inline constexpr WeightFormat kInt4{"int4_", 4, true};
inline constexpr WeightFormat kFp8{"fp8_", 8, true};
inline constexpr WeightFormat kMxfp4{"mxfp4_", 4, true, 32};

inline constexpr int kFp8Block = 128;

// dot_loop.h has the first, matrix_loop.h the next three, and tiled/ the last two.
enum class MainLoop { kDot, kMatrix, kColumns, kExchange, kTiled, kDotTiled };

// The kernels that a tile has, besides the plain ones for fp16 and bf16.
enum GemmVariant {
  kFp8Inputs = 1,
  kNormed = 2,   // With the RMSNorm prologue.
  kExperts = 4,  // With the schedulers of moe/.
};

struct GemmTile {
  WeightFormat format;
  MainLoop loop;
  int tokens;
  int rows;             // Of one wave.
  int depth;            // Steps of k whose loads are in flight. pipeline_depth() adapts it to the arch.
  int words = 4;        // 32-bit words in one load of W.
  int max_threads = 0;  // The launch bound, and the largest block that is planned.
  int variants = 0;

  constexpr bool has(GemmVariant variant) const { return variants & variant; }
  constexpr bool is_dot() const { return loop == MainLoop::kDot; }
  constexpr bool is_tiled() const { return loop == MainLoop::kTiled || loop == MainLoop::kDotTiled; }
  constexpr bool takes(DType dtype) const { return is_half(dtype) || (has(kFp8Inputs) && is_fp8(dtype)); }

  // Two tiles are the same if their kernels have the same name.
  constexpr bool operator==(const GemmTile& other) const {
    return format == other.format && loop == other.loop && tokens == other.tokens && rows == other.rows &&
           depth == other.depth && words == other.words;
  }
};

// Tuning tables store these kernels' names, so a released row must stay.
// clang-format off
inline constexpr GemmTile kGemmTiles[] = {
    // format, loop, tokens, rows, depth, words, max_threads, variants
    {kDense, MainLoop::kDot, 1, 1, 4, 4, 512},
    {kDense, MainLoop::kDot, 1, 2, 2, 4, 512, kFp8Inputs | kNormed | kExperts},
    {kDense, MainLoop::kDot, 2, 2, 2, 4, 512, kFp8Inputs | kNormed | kExperts},
    {kDense, MainLoop::kDot, 4, 4, 1, 4, 256, kFp8Inputs | kNormed | kExperts},
    {kDense, MainLoop::kDot, 8, 4, 1, 4, 256},
    {kDense, MainLoop::kMatrix, 8, 16, 2, 4, 512},
    {kDense, MainLoop::kMatrix, 8, 16, 4, 4, 512, kNormed | kExperts},
    {kDense, MainLoop::kMatrix, 16, 16, 2, 4, 512, kExperts},
    {kDense, MainLoop::kMatrix, 16, 16, 4, 4, 512},
    {kDense, MainLoop::kMatrix, 32, 16, 2, 4, 512},
    {kDense, MainLoop::kMatrix, 32, 32, 2, 4, 512},
    {kInt4, MainLoop::kDot, 1, 2, 1, 4, 512},
    {kInt4, MainLoop::kDot, 1, 4, 1, 4, 512, kNormed | kExperts},
    {kInt4, MainLoop::kDot, 2, 4, 1, 4, 256, kNormed | kExperts},
    {kInt4, MainLoop::kDot, 4, 4, 1, 4, 256, kNormed | kExperts},
    {kInt4, MainLoop::kDot, 1, 4, 1, 2, 256},
    {kInt4, MainLoop::kDot, 4, 4, 1, 2, 256},
    {kInt4, MainLoop::kDot, 4, 4, 1, 1, 256, kExperts},
    {kInt4, MainLoop::kMatrix, 8, 16, 1, 4, 512, kNormed | kExperts},
    {kInt4, MainLoop::kMatrix, 8, 32, 1, 4, 512, kNormed | kExperts},
    {kInt4, MainLoop::kMatrix, 16, 16, 1, 4, 512},
    {kInt4, MainLoop::kMatrix, 16, 32, 1, 4, 512, kExperts},
    {kInt4, MainLoop::kMatrix, 24, 32, 1, 4, 512},
    {kInt4, MainLoop::kMatrix, 32, 32, 1, 4, 256},
    {kInt4, MainLoop::kMatrix, 32, 64, 1, 4, 256},
    {kInt4, MainLoop::kMatrix, 8, 32, 1, 2, 512},
    {kInt4, MainLoop::kMatrix, 16, 32, 1, 2, 512, kExperts},
    {kInt4, MainLoop::kMatrix, 32, 32, 1, 2, 256},
    {kInt4, MainLoop::kMatrix, 8, 32, 2, 1, 512},
    {kInt4, MainLoop::kMatrix, 16, 32, 2, 1, 512},
    {kInt4, MainLoop::kMatrix, 32, 32, 2, 1, 256},
    {kInt4, MainLoop::kColumns, 2, 16, 1, 4, 512, kExperts},
    {kInt4, MainLoop::kColumns, 2, 32, 1, 4, 512, kNormed},
    {kInt4, MainLoop::kColumns, 4, 16, 1, 4, 512},
    {kInt4, MainLoop::kColumns, 4, 32, 1, 4, 512, kNormed | kExperts},
    {kInt4, MainLoop::kExchange, 8, 16, 1, 4, 512, kExperts},
    {kInt4, MainLoop::kExchange, 8, 32, 1, 4, 512, kNormed},
    {kInt4, MainLoop::kExchange, 16, 16, 1, 4, 512},
    {kInt4, MainLoop::kExchange, 16, 32, 1, 4, 512, kExperts},
    {kInt4, MainLoop::kExchange, 24, 32, 1, 4, 512},
    {kInt4, MainLoop::kExchange, 32, 32, 1, 4, 256},
    {kFp8, MainLoop::kDot, 1, 2, 2, 4, 512, kNormed | kExperts},
    {kFp8, MainLoop::kDot, 1, 4, 1, 4, 512, kNormed},
    {kFp8, MainLoop::kDot, 2, 4, 1, 4, 256, kNormed | kExperts},
    {kFp8, MainLoop::kDot, 4, 4, 1, 4, 256, kNormed | kExperts},
    {kFp8, MainLoop::kDot, 4, 4, 1, 2, 256, kExperts},
    {kFp8, MainLoop::kMatrix, 8, 16, 2, 4, 512, kNormed | kExperts},
    {kFp8, MainLoop::kMatrix, 16, 16, 2, 4, 512, kExperts},
    {kFp8, MainLoop::kMatrix, 24, 32, 1, 4, 512},
    {kFp8, MainLoop::kMatrix, 32, 32, 1, 4, 256},
    {kFp8, MainLoop::kMatrix, 32, 64, 1, 4, 256},
    {kFp8, MainLoop::kMatrix, 16, 16, 1, 8, 512, kNormed | kExperts},
    {kFp8, MainLoop::kMatrix, 32, 32, 1, 8, 256},
    {kMxfp4, MainLoop::kDot, 1, 2, 1, 4, 512},
    {kMxfp4, MainLoop::kDot, 1, 4, 1, 4, 512, kNormed | kExperts},
    {kMxfp4, MainLoop::kDot, 2, 4, 1, 4, 256, kNormed | kExperts},
    {kMxfp4, MainLoop::kDot, 4, 4, 1, 4, 256, kNormed | kExperts},
    {kMxfp4, MainLoop::kMatrix, 16, 32, 1, 4, 256, kNormed | kExperts},
    {kMxfp4, MainLoop::kMatrix, 32, 32, 1, 4, 256},
    {kMxfp4, MainLoop::kMatrix, 16, 32, 1, 2, 512, kExperts},
    {kMxfp4, MainLoop::kMatrix, 32, 32, 1, 2, 256},
    {kMxfp4, MainLoop::kColumns, 2, 16, 1, 4, 512},
    {kMxfp4, MainLoop::kColumns, 2, 32, 1, 4, 512, kNormed | kExperts},
    {kMxfp4, MainLoop::kColumns, 2, 32, 2, 4, 512},
    {kMxfp4, MainLoop::kColumns, 4, 32, 1, 4, 512, kNormed | kExperts},
    {kMxfp4, MainLoop::kExchange, 8, 16, 1, 4, 512},
    {kMxfp4, MainLoop::kExchange, 8, 32, 1, 4, 512, kNormed | kExperts},
    {kMxfp4, MainLoop::kExchange, 16, 32, 1, 4, 512, kExperts},
    {kMxfp4, MainLoop::kExchange, 24, 32, 1, 4, 512},
    {kMxfp4, MainLoop::kExchange, 32, 32, 1, 4, 512},
    {kDense, MainLoop::kTiled, 64, 16, 1, 4, 256},
    {kDense, MainLoop::kTiled, 64, 32, 1, 4, 256, kExperts},
    {kDense, MainLoop::kTiled, 96, 32, 1, 4, 256, kExperts},
    {kDense, MainLoop::kDotTiled, 32, 128, 1, 4, 256, kExperts},
    {kInt4, MainLoop::kTiled, 64, 16, 1, 4, 256},
    {kInt4, MainLoop::kTiled, 64, 32, 1, 4, 256, kExperts},
    {kInt4, MainLoop::kTiled, 96, 32, 1, 4, 256, kExperts},
    {kInt4, MainLoop::kTiled, 128, 32, 1, 4, 256, kExperts},
    {kInt4, MainLoop::kDotTiled, 32, 128, 1, 4, 256, kExperts},
    {kFp8, MainLoop::kTiled, 64, 16, 1, 4, 256},
    {kFp8, MainLoop::kTiled, 64, 32, 1, 4, 256, kExperts},
    {kFp8, MainLoop::kTiled, 96, 32, 1, 4, 256},
    {kFp8, MainLoop::kTiled, 128, 32, 1, 4, 256, kExperts},
    {kFp8, MainLoop::kDotTiled, 32, 128, 1, 4, 256, kExperts},
    {kMxfp4, MainLoop::kTiled, 64, 16, 1, 4, 256},
    {kMxfp4, MainLoop::kTiled, 64, 32, 1, 4, 256, kExperts},
    {kMxfp4, MainLoop::kTiled, 96, 32, 1, 4, 256},
    {kMxfp4, MainLoop::kTiled, 128, 32, 1, 4, 256, kExperts},
    {kMxfp4, MainLoop::kDotTiled, 32, 128, 1, 4, 256, kExperts},
};
// clang-format on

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
  // Half a token tile saves work only where an instruction is that narrow.
  if (tile.tokens > 16 && tile.tokens % simd.matrix_columns) {
    return false;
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
