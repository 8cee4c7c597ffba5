// The attention kernels' arguments, and their launchers. These take checked arguments and never see torch.
#pragma once

#include "attention/plan.h"
#include "platform/device.h"
#include "platform/divisor.h"

namespace vllm_rocm {

// [tokens, heads, head size]. Every stride here is in bytes.
struct HeadsView {
  char* data;
  int64_t token_stride;
  int64_t head_stride;
};

// [blocks, block size, KV heads, head size].
struct CacheView {
  char* data;
  int64_t block_stride;
  int64_t slot_stride;
  int64_t head_stride;
  const float* scale;  // Null unless the cache is fp8 and has one.
};

// In vectors of 8 elements, which spares the copy loop two 64-bit multiplications a row.
struct CacheRows {
  uint32_t block_stride;
  uint32_t slot_stride;
  uint32_t last_vector;  // Of a head.
};

// New tokens as the projection left them, for a call that prepares them itself.
struct NewTokens {
  HeadsView q;
  HeadsView k;
  HeadsView v;
  const float* angles;  // For each token, the cosines of its rotated pairs and then their sines.
  int64_t angles_stride;
  const int* slots;
  const char* q_weight;  // This and the next are null without a norm.
  const char* k_weight;
  const float* q_scales;  // One for each token, or null.
  int rotated_pairs;
  bool interleaved;   // A pair is two neighbours, and not an element from each half of what rotates.
  bool normalises_v;  // Without a weight.
  float inverse_head;
  float epsilon;
  float weight_offset;
  uint32_t cache_slots;
};

// Each token's list of slots, and room for the same as a bit for each position.
struct ListMasks {
  const int* lists;
  int64_t list_stride;
  const int* list_lengths;
  uint32_t* bits;
  int list_width;
  int words;  // Of one token.
};

struct AttentionArgs {
  const int* query_starts;  // Null in a step, where each sequence has `decode_queries` of the `new_tokens`.
  const int* lengths;
  const int* table;
  int64_t table_stride;
  // These three are what the tensors can hold. The counts on the device are clamped to them.
  int sequences;
  int tokens;
  int key_capacity;
  Divisor kv_heads;
  Divisor group;
  Divisor block_size;
  Divisor decode_tiles;
  Divisor decode_queries;
  Divisor q_heads;
  uint32_t cache_blocks;
  uint32_t split_rows;
  int prefill_tiles;
  int splits;
  int k_buffers;
  int value_width;  // Of the kernel, and so of its partial results.
  int value_width_log2;
  int merge_lanes_log2;
  HeadsView q;
  HeadsView out;
  CacheView k;
  CacheView v;
  CacheRows k_rows;
  CacheRows v_rows;
  DType dtype;
  DType cache_dtype;
  DType sink_dtype;
  bool causal;
  bool is_prefill;
  bool values_are_keys;  // V is a view of the start of each row of K.
  int window;
  // A softcap of 0 is none.
  float scale;
  float softcap;
  const void* sinks;
  float* partials;         // Each split's output, then its row_max and row_sum. `Partials` has the layout.
  HeadsView gate;          // The output is multiplied by the sigmoid of this, unless it is null.
  int* counters;           // One for each tile of rows, if its last workgroup merges the splits. Otherwise null.
  int64_t q_split_stride;  // Zero unless decode prepares `new_tokens`. `q` is then room for each split's copy.
  NewTokens new_tokens;
  ListMasks list_masks;
};

struct WriteCacheArgs {
  HeadsView k;
  HeadsView v;
  CacheView k_cache;
  CacheView v_cache;
  const void* slots;
  bool slots_are_64_bit;
  int64_t cache_slots;
  uint32_t block_size;
  uint32_t kv_heads;
  uint32_t head;
  uint32_t value_head;
  DType cache_dtype;
};

// Each view has the part of a head that rotates.
struct LatentRopeArgs {
  HeadsView q;
  HeadsView q_out;
  const char* kv;  // For each token, its latent and then the part of its key that rotates.
  int64_t kv_stride;
  const float* angles;
  int64_t angles_stride;
  const int* slots;
  const uint16_t* weight;  // Of the latent's norm.
  int heads;
  int latent;
  int rotated_pairs;
  bool interleaved;
  DType dtype;
  float inverse_latent;
  float epsilon;
  int cache_slots;
  Divisor block_size;
  CacheView cache;
};

void launch_prepare(const Geometry& geometry, int head, const AttentionArgs& args, const Queue& queue);
void launch_prefill(const AttentionLaunch& plan, AttentionArgs args, const Queue& queue);
void launch_masked_prefill(const Geometry& masks, const AttentionLaunch& plan, AttentionArgs args, const Queue& queue);
void launch_decode(const AttentionLaunch& plan, const AttentionArgs& args, const Queue& queue);
void launch_merge(const Geometry& geometry, const AttentionArgs& args, const Queue& queue);

void launch_write_cache(const WriteCachePlan& plan, const WriteCacheArgs& args, const Queue& queue);
void launch_latent_rope(const Geometry& geometry, const LatentRopeArgs& args, const Queue& queue);

}  // namespace vllm_rocm
