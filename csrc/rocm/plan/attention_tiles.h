// The shape of an attention workgroup and its LDS. The planner checks these bytes, and the kernel uses these offsets.
#pragma once

#include "platform/arch.h"

namespace vllm_rocm {

// The launch bound of every attention kernel. No shape below has a larger block.
inline constexpr int kAttentionMaxThreads = 256;

inline constexpr int kHeadSizes[] = {64, 128, 256};
inline constexpr int kKeyTiles[] = {64, 32, 16};

// Without a matrix unit, this many neighbouring lanes share a set of query rows.
inline constexpr int kVectorRowLanes = 8;

// A row is one query head of one token, so the heads of a KV head share every tile of the cache.
struct AttentionShape {
  int row_waves;             // Waves with rows of their own.
  int wave_rows;             // Rows in each.
  int value_waves;           // Waves that share those rows, and split the head's dimensions in the second product.
  int most_keys;             // The largest key tile whose scores fit in registers.
  int parked;                // How many of Q's dimensions wait in LDS. The rest stay in registers.
  bool may_double;           // Whether there are registers for two tiles on their way to LDS at once.
  int k_pad, v_pad;          // Bytes after each row in LDS, so that operand reads don't collide in banks.
  bool looks_ahead = false;  // Whether there are registers for the scores of two tiles.

  constexpr int rows() const { return row_waves * wave_rows; }
  constexpr int waves() const { return row_waves * value_waves; }
};

// RDNA has 256 registers a lane, and at a head of 256 the output alone takes half of them.
constexpr AttentionShape attention_shape(Matrix matrix, int wave, int head, bool decode) {
  const bool large = head == 256;
  if (matrix == Matrix::kNone) {  // K is swizzled, not padded: at a head of 256 the tiles fill LDS exactly.
    return {4, decode ? wave / kVectorRowLanes : 16, 1, 32, head, !large, 0, 0};
  }
  const bool cdna = wave == 64, nvidia = matrix == Matrix::kMmaSync, mirrored = matrix == Matrix::kWmmaMirrored;
  const int k_pad = nvidia ? 64 : cdna ? 32 : 16, v_pad = nvidia ? 16 : cdna ? 32 : 0;
  // Decode is bound by memory. Its waves all compute the scores, which is cheaper than merging more partial results.
  if (decode)
    return {1, 16, head / 64, nvidia && !large ? 64 : 32, mirrored ? head : 0, true, k_pad, v_pad, nvidia || cdna};
  if (cdna) return {4, 32, 1, large ? 32 : 64, 0, true, k_pad, v_pad, true};
  if (nvidia) return {large ? 8 : 4, large ? 16 : 32, 1, 32, head == 128 ? head : 0, !large, k_pad, v_pad};
  if (matrix == Matrix::kWmma32) return {8, 16, 1, 64, 0, true, k_pad, v_pad};
  if (large) return {4, 16, 1, 16, head, false, k_pad, v_pad};
  return {8, 16, 1, 32, mirrored && head > 64 ? head : 0, true, k_pad, v_pad};
}

// LDS holds Q, then V, then K's buffers. Tiles are 16-bit there whatever the cache's dtype.
struct AttentionFootprint {
  int k_pitch, v_pitch;
  int v_offset, k_offset, k_buffer_bytes;
  int bytes;
};

constexpr AttentionFootprint attention_footprint(const AttentionShape& shape, int head, int keys, int k_buffers) {
  const int k_pitch = 2 * head + shape.k_pad, v_pitch = 2 * head + shape.v_pad;
  const int v_offset = shape.rows() * 2 * shape.parked, k_offset = v_offset + keys * v_pitch;
  return {k_pitch, v_pitch, v_offset, k_offset, keys * k_pitch, k_offset + k_buffers * keys * k_pitch - shape.k_pad};
}

// Whether some arch with this layout can run this key tile. No code is made for the rest.
constexpr bool attention_tile_exists(Matrix matrix, int wave, int head, bool decode, int keys) {
  const AttentionShape shape = attention_shape(matrix, wave, head, decode);
  if (keys > shape.most_keys || (decode && keys < shape.most_keys)) return false;
  for (const Arch& arch : kArchs) {
    if (arch.matrix == matrix && arch.wave == wave && attention_footprint(shape, head, keys, 1).bytes <= arch.lds_bytes)
      return true;
  }
  return false;
}

}  // namespace vllm_rocm
