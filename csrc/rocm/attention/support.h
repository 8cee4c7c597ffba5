// The limits of the attention kernels. The ops enforce these limits, and Python asks them when it routes a call.
#pragma once

#include "attention/kernel_list.h"

namespace vllm_rocm {

// A pair of [blocks, block size, KV heads, head size] caches.
struct CacheLayout {
  DType dtype;
  int64_t blocks;
  int64_t block_size;
  int64_t kv_heads;
  int64_t head;        // Without the scales of an int8 cache.
  int64_t value_head;  // At most `head`.
  int alignment;       // Of the rows, in bytes. Zero if a row's elements are not adjacent.
  int64_t max_stride;  // Between blocks or slots, in elements.
};

// Who applies RoPE to the new tokens and stores them in the cache.
enum class Preparer {
  kCaller,
  kDecode,  // It then takes every sequence.
  kOwnLaunch,
};

struct AttentionProblem {
  DType dtype;  // Of Q and the output.
  CacheLayout cache;
  int64_t q_heads;  // A positive multiple of the KV heads.
  int64_t sequences;
  int64_t tokens;
  int64_t max_queries;  // This and the next are upper bounds for one sequence.
  int64_t max_keys;
  int64_t table_blocks;  // In one row of the block table.
  int64_t window = 0;    // Zero for none, as is the next.
  double softcap = 0.0;
  int64_t counters = 0;  // That the caller lends, so that decode may merge its own splits.
  Preparer preparer = Preparer::kCaller;
  std::optional<int64_t> list_width = std::nullopt;  // If each token sees only its own list.
};

struct WriteCacheProblem {
  DType dtype;  // Of K and V.
  CacheLayout cache;
  int64_t tokens;
  bool aligned;  // The rows of K and V start on 16-byte boundaries.
};

struct RopeProblem {
  DType dtype;
  CacheLayout cache;
  int64_t tokens;
  int64_t heads;  // Of q, and one for the key.
};

UnsupportedReason head_size_unsupported(int64_t head, int64_t value_head);
UnsupportedReason attention_unsupported(const AttentionProblem& problem);
UnsupportedReason write_cache_unsupported(const WriteCacheProblem& problem);

// For a call that applies RoPE and writes the cache. Where decode does that, every sequence has `max_queries` tokens.
UnsupportedReason rope_attention_unsupported(const AttentionProblem& problem);

// The problem of such a call whose tokens have lists of up to `width` slots. They count only if the table is wider.
AttentionProblem with_lists(AttentionProblem problem, int64_t width);

// A problem with lists as one without, in which each token is a sequence whose table is its list.
AttentionProblem with_lists_as_tables(AttentionProblem problem);

// The cache's values are the latent.
UnsupportedReason latent_rope_unsupported(const RopeProblem& problem);

}  // namespace vllm_rocm
