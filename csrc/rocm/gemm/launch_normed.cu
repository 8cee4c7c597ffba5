#include "gemm/formats/dense.h"
#include "gemm/formats/int4.h"
#include "gemm/kernel.h"

namespace vllm_rocm {

// These give the kernels the names that plans, profilers and the audit show.
template <class T, int Tokens, int Rows, int Depth>
struct normed_dot_gemm : GemmKernel<DenseFormat<T>, MainLoop::kDot, Tokens, Rows, Depth, true> {};
template <class T, int Tokens, int Rows, int Depth>
struct normed_matrix_gemm : GemmKernel<DenseFormat<T>, MainLoop::kMatrix, Tokens, Rows, Depth, true> {};
template <class T, int Tokens, int Rows, int Depth, int LoadWords>
struct normed_int4_dot_gemm : GemmKernel<Int4Format<T, LoadWords>, MainLoop::kDot, Tokens, Rows, Depth, true> {};
template <class T, int Tokens, int Rows, int Depth, int LoadWords>
struct normed_int4_matrix_gemm : GemmKernel<Int4Format<T, LoadWords>, MainLoop::kMatrix, Tokens, Rows, Depth, true> {};
template <class T, int Tokens, int Rows, int Depth, int LoadWords>
struct normed_int4_column_gemm : GemmKernel<Int4Format<T, LoadWords>, MainLoop::kColumns, Tokens, Rows, Depth, true> {};
template <class T, int Tokens, int Rows, int Depth, int LoadWords>
struct normed_int4_exchange_gemm
    : GemmKernel<Int4Format<T, LoadWords>, MainLoop::kExchange, Tokens, Rows, Depth, true> {};

void launch_normed_gemm(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) {
    with_index<std::size(kGemmTiles)>(plan.choice.tile, [&](auto row) {
      constexpr GemmTile t = kGemmTiles[decltype(row)::value];
      if constexpr (!t.has_normed) {
        throw std::logic_error("a plan names a tile that has no kernel with the RMSNorm prologue");
      } else if constexpr (t.format == kDense && t.loop == MainLoop::kDot) {
        launch<normed_dot_gemm<T, t.tokens, t.rows, t.depth>>(plan.geometry, args, queue);
      } else if constexpr (t.format == kDense) {
        launch<normed_matrix_gemm<T, t.tokens, t.rows, t.depth>>(plan.geometry, args, queue);
      } else if constexpr (t.loop == MainLoop::kDot) {
        launch<normed_int4_dot_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
      } else if constexpr (t.loop == MainLoop::kMatrix) {
        launch<normed_int4_matrix_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
      } else if constexpr (t.loop == MainLoop::kColumns) {
        launch<normed_int4_column_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
      } else {
        launch<normed_int4_exchange_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
      }
    });
  });
}

}  // namespace vllm_rocm
