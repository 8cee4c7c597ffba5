// The sizes of the kernels around the experts' products. Those products' tiles are the rows of kGemmTiles that have
// the kExperts variant.
#pragma once

#include "gemm/kernel_list.h"

namespace vllm_rocm {

// Each token chooses top_k experts. A pair is a token and one of its choices, and is numbered token * top_k + choice.
// This says how a workgroup finds the pairs that it multiplies.
enum class Grouping {
  kAlone,    // It has one pair.
  kByToken,  // Each of its teams has one of a token's pairs, so the workgroup can add their results.
  kScanned,  // It searches the ids for the pairs that share an expert.
  kSorted,   // A kernel before it has sorted the pairs by expert.
};

inline constexpr int kMaxScannedPairs = 1024;
inline constexpr int kMaxExperts = 1 << 16;

inline constexpr int kSortThreads = 512;
inline constexpr int kSumThreads = 128;
inline constexpr int kSumColumns = 4;  // Of one thread.

// select_experts gives each expert a thread.
inline constexpr int kMaxRoutedExperts = 1024;

// The router's last workgroup can choose among as many experts as it has threads.
inline constexpr int kMinRouterThreads = 256;
inline constexpr int kMaxRouterThreads = 512;

}  // namespace vllm_rocm
