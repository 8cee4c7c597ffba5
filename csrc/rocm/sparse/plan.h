// The plans of the indexer, of the choice of blocks, and of the slots that attention then reads.
//
// The choice is two launches for each chunk of queries. One scores the blocks, and one takes the best of each query.
// Where no query can see more blocks than it may take, there are no scores.
#pragma once

#include "sparse/support.h"

namespace vllm_rocm {

inline constexpr int kIndexerMaxThreads = 64;  // One wave.
inline constexpr int kListMaxThreads = 1024;   // Of the kernels that give each query a workgroup.
inline constexpr int kListMaxWaves = 32;
inline constexpr int kListBatch = 8;  // The entries that a lane of those loads at once.

inline constexpr int kScoreWaves = 4;
inline constexpr int kScoreMaxThreads = 256;
inline constexpr int kScoreMaxQueries = 16;  // In a workgroup's tile.

// The keys that a wave holds in registers. With a single lane group, every lane holds the whole of each of its keys.
constexpr int score_wave_keys(const Simd& simd, int width) {
  const int elements = !simd.has_matrix() ? 128 * simd.wave : simd.k_groups == 1 ? 16 * width : 32 * 128;
  return elements / width;
}

// LDS holds what each query of the tile sees, and then the queries. Each of their heads is padded with zeros.
inline constexpr int kScoreQueriesOffset = 8 * kScoreMaxQueries;
constexpr int score_query_pitch(const Simd& simd, int heads, int width) { return 2 * heads * width + simd.row_pad; }

inline constexpr int kRadixBits = 11;
inline constexpr int kRadixBins = 1 << kRadixBits;

// The start of the top-k's LDS. The chosen blocks follow it.
struct RadixState {
  uint32_t bins[kRadixBins];
  uint32_t wave_counts[2][kListMaxWaves];
  // The bin that holds the last block to be chosen, the blocks in it, and how many of those are chosen.
  uint32_t digit;
  uint32_t candidates;
  uint32_t wanted;
};

struct SelectionChunk {
  int queries;
  int tile_queries;
  std::optional<PlannedLaunch> scores;
  PlannedLaunch top;
};

PlannedLaunch plan_indexer(const Arch& arch, const IndexerProblem& problem);
PlannedLaunch plan_prepare(const Arch& arch, const PrepareProblem& problem);
PlannedLaunch plan_top(const Arch& arch, const TopProblem& problem);

// The chunk that starts at query `first`. None is larger than the first. `sequences` affects only speed.
SelectionChunk plan_selection(const Arch& arch, const SelectionProblem& problem, int64_t sequences, int64_t first);

PlannedLaunch plan_list_slots(int64_t queries, int64_t width);

std::vector<KernelDemand> sparse_demands(const Arch& arch);

}  // namespace vllm_rocm
