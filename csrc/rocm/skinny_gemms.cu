#include "skinny_gemms.h"

#include "kernels/dot_gemm.h"
#include "kernels/llgemm1.h"
#include "kernels/matrix_gemm.h"
#include "kernels/sum_slices.h"
#include "platform/launch.h"

namespace vllm_rocm {
namespace {

template <class T>
void launch_tile(const GemmPlan& plan, const GemmArgs& args, const Queue& queue) {
  with_index<std::size(kGemmTiles)>(plan.choice.tile, [&](auto i) {
    constexpr GemmTile kTile = kGemmTiles[decltype(i)::value];
    if constexpr (kTile.kernel == GemmKernel::kDot && (sizeof(T) == 2 || kTile.tokens <= kFp8MaxTokens)) {
      launch<dot_gemm<T, kTile.tokens, kTile.rows, kTile.depth>>(plan.geometry, args, queue);
    } else if constexpr (kTile.kernel == GemmKernel::kMatrix && sizeof(T) == 2) {
      launch<matrix_gemm<T, kTile.tokens, kTile.rows, kTile.depth>>(plan.geometry, args, queue);
    } else {
      throw std::logic_error("a plan names a tile that has no kernel for its dtype");
    }
  });
}

}  // namespace

void launch_gemm(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue) {
  if (is_int4(kGemmTiles[plan.choice.tile])) {
    launch_int4_tile(plan, dtype, args, queue);
  } else if (is_fp8(dtype)) {
    with_fp8_type(dtype, [&]<class T>(T) { launch_tile<T>(plan, args, queue); });
  } else {
    with_half_type(dtype, [&]<class T>(T) { launch_tile<T>(plan, args, queue); });
  }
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
