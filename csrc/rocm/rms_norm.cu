#include "rms_norm.h"

#include "kernels/norm_in_blocks.h"
#include "kernels/norm_in_registers.h"
#include "platform/launch.h"

namespace vllm_rocm {
namespace {

template <class T, class W, class Mode>
void launch_variant(const NormPlan& plan, const NormArgs& args, const Queue& queue) {
  with_index<std::size(kNormRuns)>(plan.variant, [&](auto i) {
    constexpr int kRuns = kNormRuns[decltype(i)::value];
    if constexpr (kRuns > 0) {
      launch<norm_in_registers<T, W, Mode, kRuns>>(plan.geometry, args, queue);
    } else {
      launch<norm_in_blocks<T, W, Mode, kRuns == 0 ? int{16 / sizeof(T)} : 1>>(plan.geometry, args, queue);
    }
  });
}

template <class T, class W>
void launch_mode(NormMode mode, const NormPlan& plan, const NormArgs& args, const Queue& queue) {
  if (mode == NormMode::kPlain) launch_variant<T, W, plain>(plan, args, queue);
  if (mode == NormMode::kAdd) launch_variant<T, W, add>(plan, args, queue);
  if (mode == NormMode::kGated) launch_variant<T, W, gated>(plan, args, queue);
}

}  // namespace

void launch_norm(const NormProblem& problem, NormArgs args, const Queue& queue) {
  const NormPlan plan = plan_norm(queue.arch, problem);
  args.rows = static_cast<uint32_t>(problem.rows), args.width = problem.width;
  args.inverse_width = static_cast<float>(1.0 / problem.width);
  args.lanes = plan.lanes, args.lanes_log2 = ceil_log2(plan.lanes);
  args.rows_per_block = plan.geometry.threads / plan.lanes;
  args.rows_per_pass = static_cast<uint32_t>(plan.geometry.blocks * args.rows_per_block);
  if (problem.dtype == DType::kF32) return launch_mode<float, float>(problem.mode, plan, args, queue);
  with_half_type(problem.dtype, [&]<class T>(T) {
    if (problem.weight_dtype == DType::kF32) return launch_mode<T, float>(problem.mode, plan, args, queue);
    launch_mode<T, T>(problem.mode, plan, args, queue);
  });
}

}  // namespace vllm_rocm
