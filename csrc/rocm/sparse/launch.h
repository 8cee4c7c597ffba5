// The sparse attention kernels' arguments, and their launchers. These take checked arguments and never see torch.
#pragma once

#include "attention/launch.h"
#include "sparse/plan.h"

namespace vllm_rocm {

// A row of integers for each sequence or query. Its stride is in elements, and every other here is in bytes.
struct IntegerRows {
  const int* data;
  int64_t stride;
};

// A head as pairs, of which the first rotate, and its norm.
struct PairLayout {
  int head;
  int rotated_pairs;
  DType dtype;
  float inverse_head;
  float epsilon;
  float weight_offset;

  static PairLayout of(DType dtype, int64_t head, int64_t rotated, double epsilon, double weight_offset) {
    return {.head = static_cast<int>(head),
            .rotated_pairs = static_cast<int>(rotated / 2),
            .dtype = dtype,
            .inverse_head = 1.0f / head,
            .epsilon = static_cast<float>(epsilon),
            .weight_offset = static_cast<float>(weight_offset)};
  }
};

struct IndexerArgs {
  HeadsView q;
  HeadsView q_out;
  const char* k;
  int64_t k_stride;
  const float* angles;
  int64_t angles_stride;  // In elements.
  const char* q_weight;
  const char* k_weight;
  char* rows;  // For each slot, a raw key, its cosines and its sines.
  int64_t row_stride;
  char* block_keys;
  int64_t sequence_stride;
  int64_t block_stride;
  IntegerRows table;
  const int* slots;
  const int* starts;
  const int* lengths;
  int* sequences_out;
  int* positions_out;
  // These five are what the tensors can hold. The counts on the device are clamped to them.
  int tokens;
  int sequences;
  int table_width;
  uint32_t cache_slots;
  uint32_t blocks;
  int heads;
  Divisor block_size;
  PairLayout layout;
};

// Says how many tokens of which sequence each query sees.
struct Visibility {
  const int* sequences;  // Null if there are none.
  const void* positions;
  const int* lengths;  // May be null.
  bool positions_are_64_bit;
  int own_token;  // One, or zero if `positions` are counts already.
  uint32_t sequence_count;
  int most_tokens;
};

// One chunk of queries.
struct TopArgs {
  Visibility visibility;
  const char* scores;  // Of the chunk's first query.
  int64_t score_stride;
  int* lists;
  int64_t list_stride;  // In elements.
  int* counts;
  IntegerRows slot_table;  // Null if the lists hold positions.
  int first_query;
  uint32_t list_width;
  uint32_t chosen_blocks;
  Divisor block_size;
  Divisor threads;
};

// Pages of rows, which a table gives to each sequence. Without a table, page s is the only one of sequence s.
struct Pages {
  IntegerRows table;
  uint32_t count;
  Divisor size;
};

struct ScoreArgs {
  Visibility visibility;
  HeadsView q;
  const char* keys;
  int64_t page_stride;
  int64_t key_stride;
  Pages pages;
  char* scores;
  int64_t score_stride;
  int first_query;
  int queries;
  int tile_queries;
  int splits;
  Divisor heads;
  uint32_t last_vector;  // Of a head.
  uint32_t chosen_blocks;
  Divisor block_size;
};

struct ListSlotsArgs {
  IntegerRows indices;
  const int* sequences;  // If this is null, each sequence has `sequence_queries` adjacent ones.
  Pages pages;
  int* slots;
  int* counts;
  int* starts;
  uint32_t width;
  uint32_t sequence_count;
  uint32_t capacity;  // The tokens that one sequence's pages can hold.
  uint32_t page_step;
  uint32_t token_step;
  Divisor sequence_queries;
  Divisor threads;
};

void launch_indexer(const Geometry& geometry, const IndexerArgs& args, const Queue& queue);
void launch_scores(const Geometry& geometry, DType dtype, ScoreArgs args, const Queue& queue);
void launch_top(const Geometry& geometry, TopArgs args, const Queue& queue);
void launch_list_slots(const Geometry& geometry, ListSlotsArgs args, const Queue& queue);

}  // namespace vllm_rocm
