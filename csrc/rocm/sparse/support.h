// The limits of the sparse attention kernels. The ops enforce these limits, and Python asks them when it routes a call.
#pragma once

#include "platform/kernel_list.h"

namespace vllm_rocm {

// An index head runs on the first of these widths that holds it.
inline constexpr int kIndexWidths[] = {128, 256};
inline constexpr int kMaxIndexHead = 256;
constexpr int index_width(int64_t head) { return *std::ranges::lower_bound(kIndexWidths, head); }

inline constexpr int kMaxIndexHeads = 64;      // One query's must fit in LDS.
inline constexpr int kMaxChosenBlocks = 8192;  // Their numbers wait in LDS.
// Sums over a wave's lanes are in fp32, which counts exactly up to here.
inline constexpr int64_t kMaxRanked = int64_t{1} << 24;

struct IndexerProblem {
  DType dtype;
  int64_t tokens;
  int64_t heads;  // Of q. There is one key.
  int64_t head;
  int64_t block_size;
};

// An indexer, and the attention heads of its layer.
struct PrepareProblem {
  IndexerProblem index;
  int64_t heads;
  int64_t kv_heads;
  int64_t head;
};

// A list holds the tokens of the chosen blocks, and then those of the unfinished block.
struct TopProblem {
  int64_t queries;
  int64_t list_width;
  int64_t block_size;
  int64_t most_tokens;  // That a query sees.

  int64_t chosen_blocks() const { return list_width / block_size; }
  int64_t blocks() const { return most_tokens / block_size; }
};

struct SelectionProblem {
  TopProblem top;
  DType dtype;
  DType key_dtype;
  int64_t heads;
  int64_t head;
  int key_alignment;  // Of the rows, in bytes. Zero if a row's elements are not adjacent.
};

// The tokens of so many blocks and of an unfinished one, within any table of slots and any bound that is not 0.
int64_t most_seen_tokens(int64_t blocks, int64_t block_size, std::optional<int64_t> table_width = std::nullopt,
                         int64_t bound = 0);

UnsupportedReason indexer_unsupported(const IndexerProblem& problem);
UnsupportedReason prepare_unsupported(const PrepareProblem& problem);
UnsupportedReason top_unsupported(const TopProblem& problem);
UnsupportedReason selection_unsupported(const SelectionProblem& problem);
UnsupportedReason list_slots_unsupported(int64_t queries, int64_t width);

}  // namespace vllm_rocm
