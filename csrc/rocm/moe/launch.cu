#include "moe/router.h"
#include "moe/select.h"
#include "moe/sort.h"
#include "moe/sum.h"
#include "platform/launch.h"

namespace vllm_rocm {

void launch_sort_pairs(const SortArgs& args, const Queue& queue) {
  launch<sort_pairs>(plan_sort_pairs(queue.arch, args.pairs.experts), args, queue);
}

void launch_sum_pairs(const SumArgs& args, const Queue& queue) {
  launch<sum_pairs>(plan_sum_pairs(args.out.n, args.out.m), args, queue);
}

void launch_select(const Geometry& geometry, const SelectArgs& args, const Queue& queue) {
  launch<select_experts>(geometry, args, queue);
}

void launch_router(const RouterProblem& problem, const Geometry& geometry, const RouterArgs& args, const Queue& queue) {
  with_half_type(problem.dtype, [&]<class T>(T) {
    if (problem.weight_dtype == DType::kF32) {
      launch<router_logits<T, float>>(geometry, args, queue);
    } else {
      launch<router_logits<T, T>>(geometry, args, queue);
    }
  });
}

}  // namespace vllm_rocm
