#include "kernels/int4_dequantize.h"
#include "kernels/int4_dot_gemm.h"
#include "kernels/int4_matrix_gemm.h"
#include "platform/launch.h"
#include "skinny_gemms.h"

namespace vllm_rocm {

void launch_int4_tile(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) {
    with_index<std::size(kGemmTiles)>(plan.choice.tile, [&](auto i) {
      constexpr GemmTile t = kGemmTiles[decltype(i)::value];
      if constexpr (t.kernel == GemmKernel::kInt4Dot) {
        launch<int4_dot_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
      } else if constexpr (t.kernel == GemmKernel::kInt4Matrix) {
        launch<int4_matrix_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
      } else if constexpr (t.kernel == GemmKernel::kInt4Columns) {
        launch<int4_column_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
      } else if constexpr (t.kernel == GemmKernel::kInt4Exchange) {
        launch<int4_exchange_gemm<T, t.tokens, t.rows, t.depth, t.words>>(plan.geometry, args, queue);
      }
    });
  });
}

void launch_dequantize(DequantizeArgs args, DType dtype, const Queue& queue) {
  const Geometry geometry = plan_dequantize(args.m, 8 * args.words);
  args.blocks_per_row = static_cast<uint32_t>(geometry.blocks / args.m);
  with_half_type(dtype, [&]<class T>(T) { launch<int4_dequantize<T>>(geometry, args, queue); });
}

}  // namespace vllm_rocm
