// What a weight format declares. Each format's file has a device type, and an entry for list.h with:
//
//   kTraits, kLimits    its WeightFormat and its FormatLimits
//   kTiles              the GemmTile of each of its kernels, whose names tuning tables store
//   Reader<T, Words>    its device type, which decodes a load of so many words to T
//   DotValue<X>         what the dot loop decodes it to, when the tokens are of type X
#pragma once

#include "platform/kernel_list.h"

namespace vllm_rocm {

// What kernels and plan rules know of a format.
struct WeightFormat {
  int id;  // Its place in list.h. The private ops take this number.
  std::string_view name;
  int weight_bits;     // Zero when W has the dtype of X.
  bool has_groups;     // Each group of a row has a scale of its own.
  int group_size = 0;  // Zero when it varies.

  constexpr bool operator==(const WeightFormat& other) const { return id == other.id; }
};

// What the ops ask of a quantized format's tensors. A group has the format's own size, if it has one. Otherwise it is a
// whole row, or else `block_size` columns, or without that a power of two.
struct FormatLimits {
  DType code_dtype;
  DType scale_dtype;
  DType other_scale_dtype = scale_dtype;
  int row_alignment;   // Of the codes, in bytes.
  int block_size = 0;  // So many rows may share their scales too. The last block may be short.
  bool has_zero_points = false;
};

// A row-major matrix.
struct MatrixView {
  const char* data;
  int64_t stride;  // In bytes.
};

// The scales and zero points of a format with groups.
struct GroupTables {
  MatrixView scales;  // [m, groups]
  MatrixView zeros;   // [m / 8, groups] words.
  int words_log2;     // Of W in one group. 31 when a group is a whole row.
  int rows_log2;      // That share a row of scales.
  DType scale_dtype;
  bool has_zeros;
};

// skinny/dot_loop.h has the first, skinny/matrix_loop.h the next three, and tiled/ the last two.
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

}  // namespace vllm_rocm
