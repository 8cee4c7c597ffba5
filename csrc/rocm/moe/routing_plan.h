// The limits and plans of the two kernels that route tokens to experts.
#pragma once

#include "moe/kernel_list.h"

namespace vllm_rocm {

struct SelectProblem {
  DType dtype;  // Of the logits.
  int64_t tokens;
  int64_t experts;
  int64_t top_k;
  int64_t groups;
  int64_t top_groups;
};

UnsupportedReason select_unsupported(const SelectProblem& problem);
PlannedLaunch plan_select(const Arch& arch, int64_t tokens, int64_t experts);

struct RouterProblem {
  DType dtype;  // Of X.
  DType weight_dtype;
  int64_t tokens;
  int64_t experts;
  int64_t width;
  bool has_shared_gate;  // It is one more row of the logits.
  int64_t counters;

  constexpr int64_t rows() const { return experts + has_shared_gate; }
  constexpr bool chooses() const { return counters >= tokens && experts <= kMaxRouterThreads; }
};

UnsupportedReason router_unsupported(const RouterProblem& problem);

// The router's launch, and that of select_experts unless the router chooses.
std::vector<PlannedLaunch> plan_router(const Arch& arch, const RouterProblem& problem);

std::vector<KernelDemand> routing_demands(const Arch& arch);

}  // namespace vllm_rocm
