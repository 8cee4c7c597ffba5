#include "gemm/formats/dense.h"
#include "gemm/kernel.h"
#include "gemm/llgemm1.h"

namespace vllm_rocm {

// These give the kernels the names that plans, profilers and the audit show.
template <class T, int Tokens, int Rows, int Depth>
struct dot_gemm : GemmKernel<DenseFormat<T>, MainLoop::kDot, Tokens, Rows, Depth> {};
template <class T, int Tokens, int Rows, int Depth>
struct matrix_gemm : GemmKernel<DenseFormat<T>, MainLoop::kMatrix, Tokens, Rows, Depth> {};

void launch_dense_gemm(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue) {
  with_tile<kDense>(plan, dtype, [&]<class T>(T, auto row) {
    constexpr GemmTile t = kGemmTiles[decltype(row)::value];
    if constexpr (t.loop == MainLoop::kDot) {
      launch<dot_gemm<T, t.tokens, t.rows, t.depth>>(plan.geometry, args, queue);
    } else {
      launch<matrix_gemm<T, t.tokens, t.rows, t.depth>>(plan.geometry, args, queue);
    }
  });
}

void launch_reduce_split_k(const GemmPlan& plan, const EpilogueArgs& out, const Queue& queue) {
  launch<reduce_split_k>(plan_reduce_split_k(out.n, out.m), {out, plan.geometry.splits}, queue);
}

void launch_llmm1(const Llmm1Plan& plan, const GemmArgs& args, const Queue& queue) {
  with_half_type(args.out.dtype, [&]<class T>(T) {
    with_index<std::size(kLlmm1Rows)>(plan.rows_index, [&](auto row) {
      launch<LLGemm1_kernel<T, kLlmm1Rows[decltype(row)::value]>>(plan.geometry, {args, plan.geometry.threads}, queue);
    });
  });
}

}  // namespace vllm_rocm
