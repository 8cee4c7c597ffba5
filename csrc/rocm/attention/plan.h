// Plans for paged attention and for the cache write.
//
// Prefill takes the sequences with many queries, with a workgroup for each
// tile of rows. Decode takes the rest, and splits their keys across workgroups (split-KV) when the sequences alone
// would not fill the card. So does prefill, when a few queries meet a long cache. A merge then joins the splits in
// order. Given counters, decode's last workgroups do that themselves, unless there are too many splits or rows. Each
// kernel finds its own sequences on the device, so the host never waits.
#pragma once

#include "attention/support.h"

namespace vllm_rocm {

inline constexpr int kMergeMaxLanes = 32;  // In the group of lanes that merges one row's splits.
inline constexpr int kMergeDepth = 5;      // The most splits that one of those lanes takes.

// A row's partial results have room for a whole number of splits in each merging lane.
constexpr int partial_slots(int splits, int lanes_log2) { return (((splits - 1) >> lanes_log2) + 1) << lanes_log2; }

// One step of the LDS ladder.
struct AttentionTile {
  AttentionShape shape;
  int width;
  int keys;
  int k_buffers;
  AttentionFootprint footprint;
};

// The fastest step comes first. Then come a single buffer for K, the smallest key tile, and both.
std::vector<AttentionTile> attention_ladder(const Arch& arch, int head, bool decode);

// The first step that fits. When none does, it throws std::invalid_argument with what each step needs.
AttentionTile fit_attention(const Arch& arch, int head, bool decode, int64_t lds_limit);

struct AttentionLaunch {
  AttentionKernel kernel;
  AttentionTile tile;
  Geometry geometry;

  // The rest joins the splits.
  std::optional<Geometry> merge = std::nullopt;
  int merge_lanes_log2 = 0;
  int64_t split_rows = 0;  // That have partial results.
};

struct AttentionPlan {
  int key_capacity;    // What the table and the cache can hold for one sequence.
  int window;          // kMaxExtent for none.
  int decode_queries;  // Decode takes the sequences with up to this many queries.
  int decode_tiles;    // The tiles of rows that so many queries make.
  bool lists_are_tables;
  int mask_words;  // For each token, if prefill takes the lists as masks.
  std::optional<PlannedLaunch> prepare;
  std::optional<PlannedLaunch> masks;
  std::optional<AttentionLaunch> prefill;
  std::optional<AttentionLaunch> decode;
  bool last_merges;        // In place of decode's `merge`.
  int64_t partial_floats;  // The two launches take turns with them.
};

// The problem must be supported, with at least one token and one sequence. `lds_limit` applies to prefill.
AttentionPlan plan_attention(const Arch& arch, const AttentionProblem& problem, int64_t lds_limit);
std::vector<PlannedLaunch> describe(const AttentionPlan& plan);

struct WriteCachePlan {
  WriteCacheKernel kernel;
  Geometry geometry;
};

WriteCachePlan plan_write_cache(const WriteCacheProblem& problem);
PlannedLaunch describe(const WriteCachePlan& plan);

// `heads` counts those of q, and one for the key.
PlannedLaunch plan_latent_rope(const Arch& arch, int64_t tokens, int64_t heads);

std::string kernel_name(const AttentionKernel& kernel);
std::vector<KernelDemand> attention_demands(const Arch& arch);

}  // namespace vllm_rocm
