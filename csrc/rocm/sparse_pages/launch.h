// The arguments of `prepare_sparse`, and its launcher. That takes checked arguments and never sees torch.
#pragma once

#include "sparse/launch.h"

namespace vllm_rocm {

// [pages, page size, heads, head size]. Here and below, strides are in bytes.
struct PagedHeads {
  char* data;
  int64_t page_stride;
  int64_t row_stride;
  int64_t head_stride;
};

// Where each token goes in a paged cache. A slot outside the cache is skipped.
struct PagedSlots {
  const int64_t* slots;
  uint32_t count;
  Divisor page_size;
};

// Heads that are normalised and rotated alike. Their keys have a weight of their own.
struct HeadGroup {
  HeadsView q;
  HeadsView q_out;
  HeadsView k;
  const char* q_weight;
  const char* k_weight;
  int heads;  // Of q.
  PairLayout layout;
};

// A table of cosines and then sines, and each token's rows of it.
struct Rotation {
  const char* table;
  int64_t row_stride;
  const char* positions;
  int64_t axis_stride;
  int last_row;
  // The pairs take the three axes in turn, until the second and the third have had so many.
  int second_axis_pairs;
  int third_axis_pairs;
};

struct PrepareArgs {
  HeadGroup main;
  HeadGroup index;
  HeadsView v;
  int kv_heads;
  Rotation rotation;
  PagedHeads k_cache;
  PagedHeads v_cache;
  PagedSlots kv_slots;
  PagedHeads block_keys;
  PagedSlots block_slots;
  PagedHeads rings;
  Pages ring_pages;
  bool rings_hold_positions;
  const int* sequences;
  const int64_t* places;
  const int* starts;
  int tokens;
  uint32_t sequence_count;
  Divisor block_size;
};

void launch_prepare(const Geometry& geometry, const PrepareArgs& args, const Queue& queue);

}  // namespace vllm_rocm
