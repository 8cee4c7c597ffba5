// The arguments of the experts' kernels, and their launchers. These take checked arguments and never see torch.
#pragma once

#include "gemm/launch.h"
#include "moe/plan.h"
#include "moe/routing_plan.h"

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

// A token's sum also gets its row of `y`, times the sigmoid of its logit. Both are null without a gated shared expert.
struct SharedExpert {
  const uint16_t* y;
  const float* logits;
  int64_t logit_stride;
};

struct SortArgs {
  Pairs pairs;
  SortedPairs sorted;
};

// One of the two products. In `gemm.out`, m counts the columns of the result, and the bias has a row for each expert.
struct ExpertArgs {
  Pairs pairs;
  SortedPairs sorted;
  Grouping grouping;
  uint32_t row_blocks;
  int list_offset;
  uint32_t pairs_per_x_row;
  uint32_t expert_rows;   // A quantized weight has all the experts' rows in one matrix.
  int64_t expert_stride;  // A dense one has this many bytes from one expert to the next.
  uint32_t row_step;      // Column j of the gate is the expert's row j * row_step,
  uint32_t up_offset;     // and that of up lies this many rows further.
  GemmArgs gemm;
  SharedExpert shared;
};

struct SumArgs {
  Pairs pairs;
  EpilogueArgs out;  // As down's.
  SharedExpert shared;
};

struct SelectArgs {
  const char* logits;
  int64_t logits_stride;  // In elements.
  const char* bias;
  DType dtype;
  DType bias_dtype;
  int threads;
  int experts;
  int top_k;
  int groups;
  int top_groups;
  bool uses_sigmoid;
  bool renormalizes;
  float scale;
  float* weights;
  int* ids;
};

struct RouterArgs {
  MatrixView x;
  MatrixView w;
  NormPrologueArgs norm;
  const char* bias;      // In the dtype of w.
  const char* last_row;  // Of the logits. It is the gate of a shared expert, if there is one.
  uint32_t width;
  int experts;
  int rows;
  char* normed;
  float* logits;
};

// format_kernels.h defines this for each entry of gemm/formats/list.h.
template <class Entry>
void launch_experts(const ExpertPlan& plan, DType dtype, const ExpertArgs& args, const Queue& queue);

void launch_sort_pairs(const SortArgs& args, const Queue& queue);
void launch_sum_pairs(const SumArgs& args, const Queue& queue);
void launch_select(const Geometry& geometry, const SelectArgs& args, const Queue& queue);
void launch_router(const RouterProblem& problem, const RouterArgs& args, const Queue& queue);

}  // namespace vllm_rocm
