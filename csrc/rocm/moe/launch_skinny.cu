// The skinny kernels of dense experts. Quantized ones are an argument of the block GEMM.
#include "gemm/launch_tile.h"
#include "moe/skinny.h"

namespace vllm_rocm {

template <class T, int... Tile>
struct expert_dot_gemm : SkinnyExpertKernel<GemmKernel<T, MainLoop::kDot, false, Tile...>> {};
template <class T, int... Tile>
struct expert_matrix_gemm : SkinnyExpertKernel<GemmKernel<T, MainLoop::kMatrix, false, Tile...>> {};

void launch_skinny_experts(const ExpertPlan& plan, const ExpertArgs& args, const Queue& queue) {
  launch_tile<DenseFormat, TileKind::kSkinnyExperts, expert_dot_gemm, expert_matrix_gemm>(plan, args.gemm.out.dtype,
                                                                                          args, queue);
}

}  // namespace vllm_rocm
