#include "gemm/formats/dense.h"
#include "gemm/formats/fp8.h"
#include "gemm/formats/int4.h"
#include "gemm/formats/mxfp4.h"
#include "gemm/launch_tile.h"
#include "moe/tiled.h"

namespace vllm_rocm {

// These give the kernels the names that plans, profilers and the audit show.
template <class T, int... Tile>
struct expert_tiled_gemm : TiledExpertKernel<T, DenseFormat<T>, MainLoop::kTiled, Tile...> {};
template <class T, int... Tile>
struct expert_dot_tiled_gemm : TiledExpertKernel<T, DenseFormat<T>, MainLoop::kDotTiled, Tile...> {};
template <class T, int... Tile>
struct expert_int4_tiled_gemm : TiledExpertKernel<T, Int4Format<f16, 4>, MainLoop::kTiled, Tile...> {};
template <class T, int... Tile>
struct expert_int4_dot_tiled_gemm : TiledExpertKernel<T, Int4Format<f16, 4>, MainLoop::kDotTiled, Tile...> {};
template <class T, int... Tile>
struct expert_fp8_tiled_gemm : TiledExpertKernel<T, Fp8Format<f16, 4>, MainLoop::kTiled, Tile...> {};
template <class T, int... Tile>
struct expert_fp8_dot_tiled_gemm : TiledExpertKernel<T, Fp8Format<f16, 4>, MainLoop::kDotTiled, Tile...> {};
template <class T, int... Tile>
struct expert_mxfp4_tiled_gemm : TiledExpertKernel<T, Mxfp4Format<f16, 4>, MainLoop::kTiled, Tile...> {};
template <class T, int... Tile>
struct expert_mxfp4_dot_tiled_gemm : TiledExpertKernel<T, Mxfp4Format<f16, 4>, MainLoop::kDotTiled, Tile...> {};

void launch_tiled_experts(const ExpertPlan& plan, DType dtype, const ExpertArgs& args, const Queue& queue) {
  const WeightFormat& format = plan.tile().format;
  if (format == kDense) {
    launch_tile<kDense, TileKind::kTiledExperts, expert_tiled_gemm, expert_dot_tiled_gemm>(plan, dtype, args, queue);
  } else if (format == kInt4) {
    launch_tile<kInt4, TileKind::kTiledExperts, expert_int4_tiled_gemm, expert_int4_dot_tiled_gemm>(plan, dtype, args,
                                                                                                    queue);
  } else if (format == kFp8) {
    launch_tile<kFp8, TileKind::kTiledExperts, expert_fp8_tiled_gemm, expert_fp8_dot_tiled_gemm>(plan, dtype, args,
                                                                                                 queue);
  } else {
    launch_tile<kMxfp4, TileKind::kTiledExperts, expert_mxfp4_tiled_gemm, expert_mxfp4_dot_tiled_gemm>(plan, dtype,
                                                                                                       args, queue);
  }
}

}  // namespace vllm_rocm
