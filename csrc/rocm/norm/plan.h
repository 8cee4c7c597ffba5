// The limits and the plans of the RMS norms.
//
// A narrow row gets a power-of-two group of lanes within a wave, and shares its workgroup with other rows. A wide row
// gets a workgroup. How a row is divided depends on its width and alignment alone, and never on the number of rows, so
// a row's bits don't depend on its batch.
#pragma once

#include "norm/kernel_list.h"

namespace vllm_rocm {

struct NormProblem {
  NormMode mode;
  DType dtype;
  DType weight_dtype;
  int64_t rows;
  int64_t width;
  bool aligned;  // Every row, and the weight, starts on a 16-byte boundary.
  double epsilon = 0.0;
};

struct NormPlan {
  NormKernel kernel;
  int lanes;  // For each row.
  Geometry geometry;
};

UnsupportedReason norm_unsupported(const NormProblem& problem);

// The problem must be supported, and its sizes positive.
NormPlan plan_norm(const Arch& arch, const NormProblem& problem);
PlannedLaunch describe(const NormPlan& plan);

// For the launch that adds a normalised branch to the residual stream.
UnsupportedReason add_branch_unsupported(DType dtype, int64_t rows, int64_t width);
PlannedLaunch plan_add_branch(const Arch& arch, DType dtype, int64_t rows, int64_t width);

std::vector<KernelDemand> norm_demands(const Arch& arch);

}  // namespace vllm_rocm
