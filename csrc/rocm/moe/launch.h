// The arguments of the experts' kernels, and their launchers. These take checked arguments and never see torch.
#pragma once

#include "gemm/block/launch.h"
#include "moe/plan.h"
#include "moe/routing_plan.h"
#include "moe/slots.h"

namespace vllm_rocm {

struct SortArgs {
  Pairs pairs;
  SortedPairs sorted;
};

// One of the two products. In `gemm.out`, m counts the columns of the result, and the bias has a row for each expert.
struct ExpertArgs : ExpertSlots {
  int64_t expert_stride;  // A dense weight has this many bytes from one expert to the next.
  uint32_t row_step;      // Column j of the gate is the expert's row j * row_step,
  uint32_t up_offset;     // and that of up lies this many rows further.
  GemmArgs gemm;
};

struct SumArgs {
  Pairs pairs;
  EpilogueArgs out;  // As down's.
  SharedExpert shared;
  NextNorm next_norm;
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
  const char* expert_scales;  // May be null.
  DType scales_dtype;
  float* weights;
  int* ids;
};

struct RouterArgs {
  MatrixView x;
  MatrixView w;
  NormArgs norm;  // Of the router's input. Its weight is null where X has been normalised already.
  const char* experts_norm_weight;
  float logit_scale;
  const char* bias;      // In the dtype of w.
  const char* last_row;  // Of the logits. It is the gate of a shared expert, if there is one.
  uint32_t width;
  int experts;
  int rows;
  int threads;
  char* normed;
  float* logits;
  int* counters;  // One for each token. Without them, the launch chooses no experts.
  SelectArgs select;
};

// format_kernels.h defines this for each format of gemm/formats/list.h.
template <class Format>
void launch_tiled_experts(const ExpertPlan& plan, const ExpertArgs& args, const Queue& queue);

void launch_skinny_experts(const ExpertPlan& plan, const ExpertArgs& args, const Queue& queue);
void launch_sort_pairs(const SortArgs& args, const Queue& queue);
void launch_sum_pairs(const SumArgs& args, const Queue& queue);
void launch_select(const Geometry& geometry, const SelectArgs& args, const Queue& queue);
void launch_router(const RouterProblem& problem, const Geometry& geometry, const RouterArgs& args, const Queue& queue);

}  // namespace vllm_rocm
