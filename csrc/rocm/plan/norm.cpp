#include "plan/norm.h"

namespace vllm_rocm {
namespace {

constexpr int kPackedThreads = 256;

// Fresh workgroups balance the card better than a stride does, so the grid strides only when it is very large.
constexpr int64_t kBlocksPerUnit = 256;

int variant_with(int runs) {
  return static_cast<int>(std::find(std::begin(kNormRuns), std::end(kNormRuns), runs) - std::begin(kNormRuns));
}

}  // namespace

NormPlan plan_norm(const Arch& arch, const NormProblem& p) {
  const int64_t row_bytes = int64_t{p.width} * size_of(p.dtype);
  const bool in_runs = p.aligned && row_bytes % 16 == 0;
  const int64_t pieces = in_runs ? row_bytes / 16 : p.width;
  // Two runs a lane keep the most bytes in flight. Four spread a lane's set-up over more of a very narrow row, spare a
  // row the barrier, or keep a wide row's workgroup small.
  const bool two_runs =
      (pieces > 16 && pieces <= 2 * arch.wave) || (pieces > 4 * arch.wave && pieces <= kNormMaxThreads);
  const int runs = !in_runs ? -1 : pieces > 4 * kNormMaxThreads ? 0 : two_runs ? 2 : 4;
  const int wanted = static_cast<int>(std::min<int64_t>(ceil_div(pieces, runs > 0 ? runs : 4), kNormMaxThreads));

  NormPlan plan{variant_with(runs), 1 << ceil_log2(wanted), {0, 1, kPackedThreads, 0}};
  if (wanted > arch.wave) {
    plan.lanes = plan.geometry.threads = static_cast<int>(ceil_div(wanted, arch.wave)) * arch.wave;
    // One float a wave, twice over: consecutive rows alternate, which saves a second barrier.
    plan.geometry.lds_bytes = 2 * 4 * plan.lanes / arch.wave;
  }
  plan.geometry.blocks =
      std::min(ceil_div(p.rows, plan.geometry.threads / plan.lanes), kBlocksPerUnit * arch.compute_units);
  return plan;
}

std::string norm_kernel_name(int variant, NormMode mode, DType dtype, DType weight_dtype) {
  constexpr const char* kModes[] = {"plain", "add", "gated"};
  const int runs = kNormRuns[variant];
  const char* const mode_name = kModes[static_cast<int>(mode)];
  if (runs > 0) return template_name("norm_in_registers", dtype, name_of(weight_dtype), mode_name, runs);
  return template_name("norm_in_blocks", dtype, name_of(weight_dtype), mode_name, runs == 0 ? 16 / size_of(dtype) : 1);
}

std::vector<KernelDemand> norm_demands(const Arch& arch) {
  constexpr std::pair<DType, DType> kTypes[] = {{DType::kF16, DType::kF16},
                                                {DType::kF16, DType::kF32},
                                                {DType::kBf16, DType::kBf16},
                                                {DType::kBf16, DType::kF32},
                                                {DType::kF32, DType::kF32}};
  std::vector<KernelDemand> demands;
  for (const NormMode mode : {NormMode::kPlain, NormMode::kAdd, NormMode::kGated}) {
    for (const auto& [dtype, weight_dtype] : kTypes) {
      // Each kernel's largest block comes at a width that is a power of two.
      for (int width = 1; width <= 1 << 20; width *= 2) {
        for (const bool aligned : {false, true}) {
          const NormPlan plan = plan_norm(arch, {mode, dtype, weight_dtype, 1 << 20, width, aligned});
          demands.push_back({norm_kernel_name(plan.variant, mode, dtype, weight_dtype), plan.geometry.threads,
                             plan.geometry.lds_bytes});
        }
      }
    }
  }
  return demands;
}

}  // namespace vllm_rocm
