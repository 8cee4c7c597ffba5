// Plans for the RMS norms.
//
// A narrow row gets a power-of-two run of lanes within a wave, and shares its workgroup with others. A wide row gets a
// workgroup. How a row is shared out depends on its width and alignment alone, never on the number of rows, so a row's
// bits don't depend on its batch.
#pragma once

#include <vector>

#include "plan/geometry.h"
#include "platform/arch.h"

namespace vllm_rocm {

enum class NormMode { kPlain, kAdd, kGated };

// The 16-byte runs that a lane keeps in registers. 0 reads the row twice, in runs; -1 does so by single elements.
inline constexpr int kNormRuns[] = {2, 4, 0, -1};

// The launch bound of every norm kernel, and the largest block that is planned.
inline constexpr int kNormMaxThreads = 512;

struct NormProblem {
  NormMode mode;
  DType dtype;
  DType weight_dtype;
  int64_t rows;
  int width;
  bool aligned;  // Every row, and the weight, starts on a 16-byte boundary.
};

struct NormPlan {
  int variant;  // An index into kNormRuns.
  int lanes;
  Geometry geometry;
};

NormPlan plan_norm(const Arch& arch, const NormProblem& problem);

std::string norm_kernel_name(int variant, NormMode mode, DType dtype, DType weight_dtype);
std::vector<KernelDemand> norm_demands(const Arch& arch);

}  // namespace vllm_rocm
