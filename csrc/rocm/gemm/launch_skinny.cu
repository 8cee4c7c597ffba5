// The skinny kernels, whose weights are dense.
#include "gemm/launch_tile.h"
#include "gemm/skinny/kernel.h"

namespace vllm_rocm {

template <class T, int... Tile>
struct dot_gemm : GemmKernel<T, MainLoop::kDot, false, Tile...> {};
template <class T, int... Tile>
struct matrix_gemm : GemmKernel<T, MainLoop::kMatrix, false, Tile...> {};
template <class T, int... Tile>
struct normed_dot_gemm : GemmKernel<T, MainLoop::kDot, true, Tile...> {};
template <class T, int... Tile>
struct normed_matrix_gemm : GemmKernel<T, MainLoop::kMatrix, true, Tile...> {};

void launch_skinny_gemm(const GemmPlan& plan, bool normed, DType dtype, const GemmArgs& args, const Queue& queue) {
  if (normed) {
    launch_tile<DenseFormat, TileKind::kNormed, normed_dot_gemm, normed_matrix_gemm>(plan, dtype, args, queue);
  } else {
    launch_tile<DenseFormat, TileKind::kSkinny, dot_gemm, matrix_gemm>(plan, dtype, args, queue);
  }
}

}  // namespace vllm_rocm
