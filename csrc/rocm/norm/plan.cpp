#include "norm/plan.h"

#include <cfloat>

namespace vllm_rocm {
namespace {

constexpr int64_t kMaxRows = int64_t{1} << 31;

// The threads of a workgroup that holds several narrow rows.
constexpr int kMultiRowThreads = 256;

// Fresh workgroups balance the card better than a grid-stride loop does, so the grid strides only when it is very
// large.
constexpr int64_t kMaxBlocksPerCu = 256;

constexpr int kMaxBranchWidth = 8 * kBranchVectors * kNormMaxThreads;

// Two vectors a lane keep the most bytes in flight. Four spread a lane's set-up over more of a very narrow row, spare a
// row the barrier, or keep a wide row's workgroup small.
NormLoads loads_for(const Arch& arch, int64_t vectors) {
  if (vectors > 4 * kNormMaxThreads) {
    return NormLoads::kVectorsTwice;
  }
  const bool fits_a_wave = vectors > 16 && vectors <= 2 * arch.wave;
  const bool needs_a_barrier_anyway = vectors > 4 * arch.wave && vectors <= kNormMaxThreads;
  return fits_a_wave || needs_a_barrier_anyway ? NormLoads::kTwoVectors : NormLoads::kFourVectors;
}

// One float for each wave, twice over. Consecutive rows alternate between the two, which saves a second barrier.
int lds_bytes_for(const Arch& arch, int threads) { return 2 * 4 * threads / arch.wave; }

std::string kernel_name(const NormKernel& kernel) {
  constexpr const char* kModes[] = {"plain", "add", "gated"};
  return template_name(kernel.in_registers() ? "norm_in_registers" : "norm_in_blocks", kernel.dtype,
                       name_of(kernel.weight_dtype), kModes[static_cast<int>(kernel.mode)], kernel.count());
}

}  // namespace

UnsupportedReason norm_unsupported(const NormProblem& p) {
  if (auto reason = dtype_reason("input", p.dtype, {DType::kF16, DType::kBf16, DType::kF32})) {
    return reason;
  }
  if (p.weight_dtype != p.dtype && p.weight_dtype != DType::kF32) {
    return concat("weight has dtype ", torch_name_of(p.weight_dtype), "; expected that of input, or float32");
  }
  if (!(p.epsilon >= 0.0 && p.epsilon <= FLT_MAX)) {
    return concat("epsilon is ", p.epsilon, "; expected a finite float that is not negative");
  }
  if (p.width > kMaxExtent || p.rows > kMaxRows) {
    return concat("input has ", p.rows, " rows of ", p.width, "; expected up to 2^31 rows of up to 2^30");
  }
  return std::nullopt;
}

NormPlan plan_norm(const Arch& arch, const NormProblem& p) {
  const int64_t row_bytes = p.width * size_of(p.dtype);
  const bool vectorized = p.aligned && row_bytes % 16 == 0;
  const int64_t row_loads = vectorized ? row_bytes / 16 : p.width;
  const NormLoads loads = vectorized ? loads_for(arch, row_loads) : NormLoads::kElementsTwice;
  const int loads_per_lane = loads == NormLoads::kTwoVectors ? 2 : 4;
  const int lanes = static_cast<int>(std::min<int64_t>(ceil_div(row_loads, loads_per_lane), kNormMaxThreads));

  NormPlan plan{{p.dtype, p.weight_dtype, p.mode, loads}, 1 << ceil_log2(lanes), {0, 1, kMultiRowThreads, 0}};
  if (lanes > arch.wave) {
    plan.lanes = static_cast<int>(ceil_div(lanes, arch.wave)) * arch.wave;
    plan.geometry.threads = plan.lanes;
    plan.geometry.lds_bytes = lds_bytes_for(arch, plan.lanes);
  }
  const int rows_per_block = plan.geometry.threads / plan.lanes;
  plan.geometry.blocks = std::min(ceil_div(p.rows, rows_per_block), kMaxBlocksPerCu * arch.compute_units);
  return plan;
}

PlannedLaunch describe(const NormPlan& plan) {
  return {plan.geometry, kernel_name(plan.kernel), concat("lanes=", plan.lanes)};
}

UnsupportedReason add_branch_unsupported(DType dtype, int64_t rows, int64_t width) {
  if (auto reason = dtype_reason("residual", dtype, {DType::kF16, DType::kBf16})) {
    return reason;
  }
  if (width < 8 || width % 8 || width > kMaxBranchWidth || rows > kMaxExtent) {
    return concat("residual has ", rows, " rows of ", width, "; expected up to 2^30 rows of a multiple of 8 up to ",
                  kMaxBranchWidth);
  }
  return std::nullopt;
}

PlannedLaunch plan_add_branch(const Arch& arch, DType dtype, int64_t rows, int64_t width) {
  const int waves = static_cast<int>(ceil_div(width, 8 * kBranchVectors * arch.wave));
  return {{rows, 1, waves * arch.wave, 4 * kBranchSums * waves}, template_name("add_normed_branch", dtype)};
}

std::vector<KernelDemand> norm_demands(const Arch& arch) {
  std::vector<KernelDemand> demands;
  for (const DType dtype : {DType::kF16, DType::kBf16}) {
    demands.push_back(plan_add_branch(arch, dtype, 1, kMaxBranchWidth).demand());
  }
  for (const NormKernel& kernel : kNormKernels) {
    demands.push_back({kernel_name(kernel), kNormMaxThreads, lds_bytes_for(arch, kNormMaxThreads)});
  }
  return demands;
}

}  // namespace vllm_rocm
