// The attention launchers. They take checked arguments and never see torch.
#pragma once

#include "plan/attention.h"
#include "platform/device.h"

namespace vllm_rocm {

// [tokens, heads, head size]. Every stride here is in bytes.
struct Heads {
  char* data;
  int64_t token_stride, head_stride;
};

// [blocks, block size, KV heads, head size].
struct Cache {
  char* data;
  int64_t block_stride, slot_stride, head_stride;
  const float* scale;  // Null unless the cache is fp8 and has one.
};

// A cache's block and slot strides in runs of 8 elements, which spares the copy loop two 64-bit multiplications a row.
struct RunStrides {
  uint32_t block, slot;
};

// Divides numbers up to 2^30 by a multiplication.
struct Divisor {
  uint32_t value, multiplier, shift;

  static constexpr Divisor of(uint32_t value) {
    if (value == 0) return {};
    const int shift = 30 + ceil_log2(value);
    return {value, static_cast<uint32_t>(ceil_div(int64_t{1} << shift, value)), static_cast<uint32_t>(shift)};
  }
  constexpr uint32_t into(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * multiplier >> shift);
  }
};

struct AttentionArgs {
  const int *query_starts, *lengths, *table;
  int64_t table_stride;
  int sequences, tokens, most_keys;  // What the tensors can hold: device-side counts are clamped to these.
  Divisor kv_heads, group, block_size, short_tiles, short_queries, q_heads;
  uint32_t cache_blocks, short_rows;
  int prefill_tiles, slices, k_buffers, head, head_log2, merge_team_log2;
  Heads q, out;
  Cache k, v;
  RunStrides k_strides, v_strides;
  DType dtype, cache_dtype, sink_dtype;
  bool causal;
  int window;
  float scale, softcap;  // A softcap of 0 is none.
  const void* sinks;
  float* partials;  // Each slice's sums, then its maximum and denominator. `Partials` has the layout.
};

struct WriteCacheArgs {
  Heads k, v;
  Cache k_cache, v_cache;
  const void* slots;
  bool slots_are_64_bit;
  int64_t cache_slots;
  uint32_t block_size, kv_heads, head;
  DType cache_dtype;
};

void launch_prefill(const AttentionLaunch& plan, AttentionArgs args, const Queue& queue);
void launch_decode(const AttentionPlan& plan, AttentionArgs args, const Queue& queue);

// `in_runs` says that every row can be moved 8 elements at a time.
void launch_write_cache(const WriteCacheArgs& args, DType dtype, int64_t tokens, bool in_runs, const Queue& queue);

}  // namespace vllm_rocm
