#include "gemm/formats/dense.h"
#include "gemm/formats/fp8.h"
#include "gemm/formats/int4.h"
#include "gemm/formats/mxfp4.h"
#include "gemm/launch_tile.h"
#include "gemm/tiled/kernel.h"

namespace vllm_rocm {

// These give the kernels the names that plans, profilers and the audit show.
template <class T, int... Tile>
struct tiled_gemm : TiledKernel<T, DenseFormat<T>, MainLoop::kTiled, Tile...> {};
template <class T, int... Tile>
struct dot_tiled_gemm : TiledKernel<T, DenseFormat<T>, MainLoop::kDotTiled, Tile...> {};
template <class T, int... Tile>
struct int4_tiled_gemm : TiledKernel<T, Int4Format<f16, 4>, MainLoop::kTiled, Tile...> {};
template <class T, int... Tile>
struct int4_dot_tiled_gemm : TiledKernel<T, Int4Format<f16, 4>, MainLoop::kDotTiled, Tile...> {};
template <class T, int... Tile>
struct fp8_tiled_gemm : TiledKernel<T, Fp8Format<f16, 4>, MainLoop::kTiled, Tile...> {};
template <class T, int... Tile>
struct fp8_dot_tiled_gemm : TiledKernel<T, Fp8Format<f16, 4>, MainLoop::kDotTiled, Tile...> {};
template <class T, int... Tile>
struct mxfp4_tiled_gemm : TiledKernel<T, Mxfp4Format<f16, 4>, MainLoop::kTiled, Tile...> {};
template <class T, int... Tile>
struct mxfp4_dot_tiled_gemm : TiledKernel<T, Mxfp4Format<f16, 4>, MainLoop::kDotTiled, Tile...> {};

void launch_tiled_gemm(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue) {
  const WeightFormat& format = plan.tile().format;
  if (format == kDense) {
    launch_tile<kDense, TileKind::kTiled, tiled_gemm, dot_tiled_gemm>(plan, dtype, args, queue);
  } else if (format == kInt4) {
    launch_tile<kInt4, TileKind::kTiled, int4_tiled_gemm, int4_dot_tiled_gemm>(plan, dtype, args, queue);
  } else if (format == kFp8) {
    launch_tile<kFp8, TileKind::kTiled, fp8_tiled_gemm, fp8_dot_tiled_gemm>(plan, dtype, args, queue);
  } else {
    launch_tile<kMxfp4, TileKind::kTiled, mxfp4_tiled_gemm, mxfp4_dot_tiled_gemm>(plan, dtype, args, queue);
  }
}

}  // namespace vllm_rocm
