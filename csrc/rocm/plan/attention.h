// Plans for paged attention.
//
// A call has up to three launches. Prefill takes the sequences with many queries, a workgroup for each tile of rows.
// Decode takes the rest, with their keys cut into slices when the sequences alone would not fill the card. A merge then
// joins the slices in order. Each kernel finds its own sequences on the device, so the host never waits.
#pragma once

#include <optional>
#include <vector>

#include "plan/attention_tiles.h"
#include "plan/geometry.h"

namespace vllm_rocm {

inline constexpr int kMergeThreads = 128;
inline constexpr int kMergeMostLanes = 32;  // That share a row's slices.
inline constexpr int kMergeDepth = 5;       // The most slices that one of them takes.
inline constexpr int kWriteCacheThreads = 128;

// A row's partial results have room for whole merge teams of slices.
constexpr int partial_slots(int slices, int team_log2) { return (((slices - 1) >> team_log2) + 1) << team_log2; }

// One step of the ladder.
struct AttentionTile {
  AttentionShape shape;
  int keys;
  int k_buffers;
  AttentionFootprint footprint;
};

// Best first: then a single buffer for K, a smaller key tile, both, and so on.
std::vector<AttentionTile> attention_ladder(const Arch& arch, int head, bool decode);

// The first step that fits. Throws std::invalid_argument, with every step's need, when none does.
AttentionTile fit_attention(const Arch& arch, int head, bool decode, int64_t lds_limit);

struct AttentionProblem {
  int head;
  int q_heads, kv_heads;
  int sequences;
  int64_t tokens;
  int64_t most_queries, most_keys;  // In one sequence.
};

struct AttentionLaunch {
  AttentionTile tile;
  Geometry geometry;
};

struct AttentionPlan {
  int short_queries;  // Sequences with up to this many queries are decode's.
  int short_tiles;    // The tiles of rows that those queries make.
  std::optional<AttentionLaunch> prefill, decode;
  std::optional<Geometry> merge;
  int merge_team_log2;
  int64_t partial_floats;
};

// `lds_limit` applies to prefill.
AttentionPlan plan_attention(const Arch& arch, const AttentionProblem& problem, int64_t lds_limit);

inline Geometry plan_write_cache(int64_t tokens) { return {tokens, 1, kWriteCacheThreads, 0}; }

std::string attention_kernel_name(bool decode, DType dtype, bool fp8_cache, int head, int keys);
std::vector<KernelDemand> attention_demands(const Arch& arch);

}  // namespace vllm_rocm
