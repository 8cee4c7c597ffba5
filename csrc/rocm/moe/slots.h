// The arguments by which a product's workgroups find their experts and their tokens.
#pragma once

#include "moe/kernel_list.h"
#include "platform/divisor.h"

namespace vllm_rocm {

// Both tensors are contiguous [tokens, top_k].
struct Pairs {
  const char* ids;
  const char* weights;
  uint32_t id_bytes;
  DType weight_dtype;
  uint32_t count;
  uint32_t top_k;
  uint32_t experts;
};

// Expert e has the pairs from order[starts[e]] up to order[starts[e + 1]], lowest first. A bad id's pair is left out.
struct SortedPairs {
  uint32_t* starts;
  uint32_t* order;
};

// An expert that every token has. Its weight is the sigmoid of the token's logit, or one without logits.
struct SharedExpert {
  const float* logits;
  int64_t logit_stride;
  const uint16_t* y;  // Its result, if it was run apart.
  bool has_pairs;     // It runs among the routed experts, and token t's pair with it is number `Pairs::count + t`.
};

struct ExpertSlots {
  Pairs pairs;
  SortedPairs sorted;
  Grouping grouping;
  Divisor row_blocks;  // Workgroups in one slot.
  int list_offset;     // Where a slot's pairs start in LDS.
  Divisor pairs_per_x_row;
  uint32_t expert_rows;  // A quantized weight has all the experts' rows in one matrix.
  SharedExpert shared;

  constexpr uint32_t row_block_of(Block block) const {
    return block.index - row_blocks.divide(block.index) * row_blocks.value;
  }
};

}  // namespace vllm_rocm
