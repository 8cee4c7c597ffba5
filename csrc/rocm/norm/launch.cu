#include "norm/launch.h"

#include "norm/branch.h"
#include "norm/in_blocks.h"
#include "norm/in_registers.h"
#include "platform/launch.h"

namespace vllm_rocm {

void launch_norm(const NormProblem& problem, NormArgs args, const Queue& queue) {
  const NormPlan plan = plan_norm(queue.arch, problem);
  args.rows = static_cast<uint32_t>(problem.rows);
  args.width = static_cast<int>(problem.width);
  args.inverse_width = static_cast<float>(1.0 / args.width);
  args.lanes = plan.lanes;
  args.lanes_log2 = ceil_log2(plan.lanes);
  args.rows_per_block = plan.geometry.threads / plan.lanes;
  args.rows_per_pass = static_cast<uint32_t>(plan.geometry.blocks * args.rows_per_block);
  with_index<std::size(kNormKernels)>(index_of(kNormKernels, plan.kernel), [&](auto row) {
    constexpr NormKernel k = kNormKernels[decltype(row)::value];
    using Mode = std::tuple_element_t<static_cast<int>(k.mode), std::tuple<plain, add, gated>>;
    if constexpr (k.in_registers()) {
      launch<norm_in_registers<TypeOf<k.dtype>, TypeOf<k.weight_dtype>, Mode, k.count()>>(plan.geometry, args, queue);
    } else {
      launch<norm_in_blocks<TypeOf<k.dtype>, TypeOf<k.weight_dtype>, Mode, k.count()>>(plan.geometry, args, queue);
    }
  });
}

void launch_add_branch(DType dtype, const Geometry& geometry, const BranchArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) { launch<add_normed_branch<T>>(geometry, args, queue); });
}

}  // namespace vllm_rocm
