// The block GEMM's arguments, and its launcher. It takes checked arguments and never sees torch.
#pragma once

#include "gemm/launch.h"
#include "moe/slots.h"

namespace vllm_rocm {

// Where the rows of up are, in a gated product. By team, they are apart, and the second half of the waves has them.
enum class Gating : uint8_t { kNone, kApart, kInterleaved, kByTeam };

// A few rows in the dtype of X, beside the quantized parts.
struct DensePart : WeightPart {
  int64_t stride;
};

// A weight with the rows of the gate, and one that has those of up from `up_row` on. They may be the same.
struct GateAndUp {
  const char* w;
  const char* up;
  uint32_t up_row;
  TypeWord type = {};  // This and the next are for two-level weights.
  TypeWord up_type = {};
};

// The first half of the norm that reads Y, as split_norm.h describes it.
struct NextNorm {
  const uint16_t* weight;
  uint16_t* weighted;  // Laid out like Y.
  float* squares;
  float weight_offset;
};

// Each line of the arguments that a wave reads delays it, so what only some calls need comes last.
struct BlockArgs {
  MatrixView x;
  GateAndUp source;  // Of the first part. Without a gate, only its `w` is used.
  int64_t w_stride;
  uint32_t vectors;  // In a row of X.
  uint32_t rows;     // Of the first part, or of one expert. With a gate apart, only the gate's count.
  uint32_t blocks;
  uint8_t k_waves;
  uint8_t waves;
  uint8_t block_rows;      // As `rows`, of one workgroup.
  uint8_t tile_rows_log2;  // 3 where experts or up start in the middle of a row tile, of which a wave then uses half.
  Gating gating;
  uint8_t token_tiles_log2;
  bool has_later_parts;
  bool has_experts;
  bool is_by_token;
  bool has_bias;
  bool has_squares;
  bool has_next_norm;
  uint32_t dense_blocks;  // These come first in the grid.
  int tokens;
  int first_column;
  GroupTables groups;
  NormArgs norm;
  const float* squares;  // With these, X has been multiplied by the norm's weight, and `norm` has none.
  NextNorm next_norm;
  EpilogueArgs out;
  const uint16_t* up_bias;
  WeightPart later_parts[kMaxParts - 1];
  ExpertSlots experts;
  Divisor team_waves;
  uint32_t first_shared_slot;
  GateAndUp shared;
  DensePart dense_parts[kMaxDenseParts];
  MatrixView plain_x;  // For the dense parts, where `x` has been prepared.
  RowMajorTables row_major;
};

// format_kernels.h defines this for each quantized format.
template <class Format>
void launch_block_gemm(const GemmChoice& choice, const Geometry& geometry, const BlockArgs& args, const Queue& queue);

}  // namespace vllm_rocm
