// Every attention kernel that is compiled, with the shape of its workgroup and its LDS. The planner checks these bytes,
// and the kernel uses these offsets.
#pragma once

#include <array>

#include "platform/kernel_list.h"

namespace vllm_rocm {

// The launch bound of prefill and decode. No shape below has a larger block.
inline constexpr int kAttentionMaxThreads = 256;
inline constexpr int kMergeThreads = 128;
inline constexpr int kWriteCacheThreads = 128;
inline constexpr int kRopeMaxThreads = 64;  // One wave.
inline constexpr int kRopeMaxHead = 256;

inline constexpr int kHeadSizes[] = {64, 128, 256};
inline constexpr int kKeyTiles[] = {64, 32, 16};
inline constexpr int kSmallestKeyTile = 16;

// Without a matrix unit, this many neighbouring lanes share a set of query rows.
inline constexpr int kVectorRowLanes = 8;

// A row is one query head of one token, so the heads of a KV head share every tile of the cache.
struct AttentionShape {
  int row_waves;               // Waves with rows of their own.
  int wave_rows;               // Rows in each of those.
  int value_waves = 1;         // Waves that share those rows, and split the head's dimensions in the second product.
  int keys;                    // The default key tile, which is the largest whose scores fit in registers.
  bool q_in_lds = false;       // Otherwise Q stays in registers.
  bool double_buffers = true;  // There are registers for two tiles on their way to LDS at once.
  bool looks_ahead = false;    // One tile's softmax runs between the next one's matrix instructions.

  constexpr int rows() const { return row_waves * wave_rows; }
  constexpr int waves() const { return row_waves * value_waves; }
};

// Registers decide the shape. With 256 for each lane of 32, the output of a head of 256 alone takes half of them.
constexpr AttentionShape attention_shape(const Simd& simd, int head, bool decode) {
  const bool large = head == 256;
  if (!simd.has_matrix()) {
    const int wave_rows = decode ? simd.wave / kVectorRowLanes : 16;
    return {.row_waves = 4, .wave_rows = wave_rows, .keys = 32, .q_in_lds = true, .double_buffers = !large};
  }
  // With a single lane group, every lane holds the whole of each of its rows of Q.
  const bool q_is_bulky = simd.k_groups == 1;
  if (decode) {
    // Decode is bound by memory. Its waves all compute the scores, which is cheaper than merging more partial results.
    return {.row_waves = 1,
            .wave_rows = 16,
            .value_waves = head / 64,
            .keys = 32,
            .q_in_lds = q_is_bulky,
            .looks_ahead = simd.separate_matrix_unit};
  }
  if (simd.registers >= 512) {
    // Half a row for each lane gives every wave size the same accumulators.
    const int wave_rows = simd.wave / 2;
    const int row_waves = 128 / wave_rows;
    // With more than four waves, two share a SIMD's registers. A large head then has none for a second tile of scores,
    // and one wave's softmax runs beside the other's matrix instructions anyway.
    const bool has_spare_registers = !large || row_waves <= 4;
    return {.row_waves = row_waves,
            .wave_rows = wave_rows,
            .keys = large ? 32 : 64,
            .looks_ahead = simd.separate_matrix_unit && has_spare_registers};
  }
  if (simd.async_lds_copy) {
    // The registers that would stage K and V hold more rows.
    return {.row_waves = large ? 8 : 4,
            .wave_rows = large ? 16 : 32,
            .keys = 32,
            .q_in_lds = head == 128,
            .double_buffers = !large};
  }
  if (large) {
    return {.row_waves = 4, .wave_rows = 16, .keys = 16, .q_in_lds = true, .double_buffers = false};
  }
  return {.row_waves = 8, .wave_rows = 16, .keys = 32, .q_in_lds = q_is_bulky && head > 64};
}

// LDS holds Q, then V, then K's buffers. Tiles are 16-bit there whatever the cache's dtype. Without a matrix unit, K is
// swizzled and not padded, because at a head of 256 the tiles fill LDS exactly.
struct AttentionFootprint {
  int k_pitch;
  int v_pitch;
  int v_offset;
  int k_offset;
  int k_buffer_bytes;
  int bytes;
};

constexpr AttentionFootprint attention_footprint(const Simd& simd, const AttentionShape& shape, int head, int keys,
                                                 int k_buffers) {
  const int k_pitch = 2 * head + simd.row_pad;
  const int v_pitch = 2 * head + simd.transposed_row_pad;
  const int v_offset = shape.q_in_lds ? shape.rows() * 2 * head : 0;
  const int k_offset = v_offset + keys * v_pitch;
  return {k_pitch, v_pitch, v_offset, k_offset, keys * k_pitch, k_offset + k_buffers * keys * k_pitch - simd.row_pad};
}

// Prefill also has the smallest key tile, for callers that limit its LDS.
constexpr bool key_tile_runs_on(const Simd& simd, int head, bool decode, int keys) {
  return keys == attention_shape(simd, head, decode).keys || (!decode && keys == kSmallestKeyTile);
}

struct AttentionKernel {
  bool decode;
  DType dtype;
  bool fp8_cache;
  int head;
  int keys;

  constexpr bool operator==(const AttentionKernel&) const = default;
};

struct WriteCacheKernel {
  DType dtype;
  bool fp8_cache;
  int elements;  // That a thread moves at a time.

  constexpr bool operator==(const WriteCacheKernel&) const = default;
};

// Calls f with each kernel that some arch runs.
template <class F>
constexpr void for_each_attention_kernel(F f) {
  for (const bool decode : {false, true}) {
    for (const int head : kHeadSizes) {
      for (const int keys : kKeyTiles) {
        const auto runs = [&](const Simd& simd) { return key_tile_runs_on(simd, head, decode, keys); };
        if (std::none_of(std::begin(kSimds), std::end(kSimds), runs)) {
          continue;
        }
        for (const DType dtype : {DType::kF16, DType::kBf16}) {
          f(AttentionKernel{decode, dtype, false, head, keys});
          f(AttentionKernel{decode, dtype, true, head, keys});
        }
      }
    }
  }
}

inline constexpr size_t kAttentionKernelCount = [] {
  size_t count = 0;
  for_each_attention_kernel([&](const AttentionKernel&) { ++count; });
  return count;
}();

inline constexpr auto kAttentionKernels = [] {
  std::array<AttentionKernel, kAttentionKernelCount> list{};
  size_t count = 0;
  for_each_attention_kernel([&](const AttentionKernel& kernel) { list[count++] = kernel; });
  return list;
}();

inline constexpr WriteCacheKernel kWriteCacheKernels[] = {
    {DType::kF16, false, 8},  {DType::kF16, false, 1},  {DType::kF16, true, 8},  {DType::kF16, true, 1},
    {DType::kBf16, false, 8}, {DType::kBf16, false, 1}, {DType::kBf16, true, 8}, {DType::kBf16, true, 1},
};

}  // namespace vllm_rocm
