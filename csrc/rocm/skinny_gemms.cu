#include "skinny_gemms.h"

#include "kernels/dot_gemm.h"
#include "kernels/llgemm1.h"
#include "kernels/matrix_gemm.h"
#include "kernels/sum_slices.h"
#include "platform/launch.h"

namespace vllm_rocm {
namespace {

template <class T, size_t I>
void launch_tile(const GemmPlan& plan, const GemmArgs& args, const Queue& queue) {
  constexpr GemmTile kTile = kGemmTiles[I];
  if constexpr (kTile.kernel == GemmKernel::kDot) {
    launch<dot_gemm<T, kTile.tokens, kTile.rows, kTile.depth>>(plan.geometry, args, queue);
  } else {
    launch<matrix_gemm<T, kTile.tokens, kTile.rows, kTile.depth>>(plan.geometry, args, queue);
  }
}

}  // namespace

void launch_gemm(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) {
    with_index<std::size(kGemmTiles)>(plan.choice.tile,
                                      [&](auto i) { launch_tile<T, decltype(i)::value>(plan, args, queue); });
  });
  if (plan.partial_floats) {
    launch<sum_slices>(plan_sum_slices(args.out.n, args.out.m), {args.out, plan.geometry.slices}, queue);
  }
}

void launch_llmm1(const Llmm1Plan& plan, const GemmArgs& args, const Queue& queue) {
  with_half_type(args.out.dtype, [&]<class T>(T) {
    with_index<std::size(kLlmm1Rows)>(plan.rows_index, [&](auto i) {
      launch<LLGemm1_kernel<T, kLlmm1Rows[decltype(i)::value]>>(plan.geometry, {args, plan.geometry.threads}, queue);
    });
  });
}

}  // namespace vllm_rocm
