// The norm kernels' arguments, and their launcher. It takes checked arguments and never sees torch.
#pragma once

#include "norm/plan.h"
#include "platform/device.h"

namespace vllm_rocm {

inline constexpr int kNormOuterDims = 3;

struct NormRows {
  char* data;
  int64_t stride[kNormOuterDims];  // In bytes, innermost first.
};

// How the gated mode joins z to the normalised value. The last is for a layer that adds its residual after a norm.
enum class Gating { kSilu, kSigmoid, kAdd };

struct NormArgs {
  uint32_t rows;
  int width;
  uint32_t inner_size;  // Of the outer dimensions, as is the next. Zero when there is only one of them.
  uint32_t middle_size;
  int lanes;       // For each row.
  int lanes_log2;  // Rounded up.
  uint32_t rows_per_block;
  uint32_t rows_per_pass;
  float inverse_width;
  float epsilon;
  float weight_offset;
  Gating gating;
  const char* weight;  // May be null.
  NormRows x;
  NormRows out;
  NormRows other;  // The residual or the gate.
  float* rstd;     // May be null.
};

// Rows with no gaps between their elements. Absent ones are null, as is the weight of an absent norm.
struct BranchRows {
  const char* data;
  int64_t stride;  // In bytes.
};

struct BranchNorm {
  const char* weight;
  float epsilon;
  float weight_offset;
};

struct BranchArgs {
  BranchRows residual;
  BranchRows branch;
  BranchRows second;  // With it, the branch is the sum of both, each under a norm of its own.
  BranchNorm after;
  BranchNorm of_first;
  BranchNorm of_second;
  BranchNorm next;
  const char* scale;  // One element, or null.
  DType scale_dtype;
  uint32_t width;
  uint32_t threads;
  float inverse_width;
  char* out;
  char* normed;
};

void launch_norm(const NormProblem& problem, NormArgs args, const Queue& queue);
void launch_add_branch(DType dtype, const Geometry& geometry, const BranchArgs& args, const Queue& queue);

}  // namespace vllm_rocm
