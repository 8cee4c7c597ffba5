// The steps that every GEMM op shares between its checks and its launch.
#pragma once

#include "ops/queue.h"
#include "skinny_gemms.h"

namespace vllm_rocm::ops {

inline constexpr int64_t kDefaultChoice = -1;

// The count is a hint that the planner has no need of: it asks the device.
void check_cu_count(std::string_view op, int64_t cu_count);

// X as n rows: a matrix with any row stride, or a tensor of another rank whose rows are evenly spaced.
struct Tokens {
  int64_t n;
  Rows rows;
};
Tokens tokens_of(const Argument& x);

// An empty bias is no bias. Without `wraps` it must have m elements.
Bias checked_bias(const OptionalTensor& bias, const char* name, const Argument& like, int64_t n, int64_t m, bool wraps);

// Allocates Y, shaped like x with m in place of k, and points `out` at it.
Tensor attach_output(GemmOutput& out, const Argument& x, int64_t m, DType dtype);

// Plans, allocates the partials if there are any, and launches.
void run_gemm(const Argument& x, const GemmProblem& problem, GemmArgs args, int64_t choice, const Queue& queue);

}  // namespace vllm_rocm::ops
