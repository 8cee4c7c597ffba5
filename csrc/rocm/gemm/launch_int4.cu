#include "gemm/dequantize.h"
#include "gemm/formats/int4.h"
#include "gemm/kernel.h"

namespace vllm_rocm {

// These give the kernels the names that plans, profilers and the audit show.
template <class T, int Tokens, int Rows, int Depth, int LoadWords>
struct int4_dot_gemm : GemmKernel<Int4Format<T, LoadWords>, MainLoop::kDot, Tokens, Rows, Depth> {};
template <class T, int Tokens, int Rows, int Depth, int LoadWords>
struct int4_matrix_gemm : GemmKernel<Int4Format<T, LoadWords>, MainLoop::kMatrix, Tokens, Rows, Depth> {};
template <class T, int Tokens, int Rows, int Depth, int LoadWords>
struct int4_column_gemm : GemmKernel<Int4Format<T, LoadWords>, MainLoop::kColumns, Tokens, Rows, Depth> {};
template <class T, int Tokens, int Rows, int Depth, int LoadWords>
struct int4_exchange_gemm : GemmKernel<Int4Format<T, LoadWords>, MainLoop::kExchange, Tokens, Rows, Depth> {};
template <class T>
struct int4_dequantize : DequantizeKernel<Int4Format<f16, 1>, T> {};

void launch_int4_gemm(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue) {
  with_tile<kInt4>(plan, dtype, [&]<class T>(T, auto row) {
    constexpr GemmTile t = kGemmTiles[decltype(row)::value];
    if constexpr (t.loop == MainLoop::kDot) {
      launch<int4_dot_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
    } else if constexpr (t.loop == MainLoop::kMatrix) {
      launch<int4_matrix_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
    } else if constexpr (t.loop == MainLoop::kColumns) {
      launch<int4_column_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
    } else {
      launch<int4_exchange_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
    }
  });
}

void launch_int4_dequantize(const Geometry& geometry, DType dtype, const DequantizeArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) { launch<int4_dequantize<T>>(geometry, args, queue); });
}

}  // namespace vllm_rocm
