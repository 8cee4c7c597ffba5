// The two-level kernels that have one loop for all types, and the way to the others.
#include "gemm/two_level/launch.h"

namespace vllm_rocm {

template <>
void launch_block_gemm<TwoLevelFormat>(const GemmChoice& choice, const Geometry& geometry, const BlockArgs& args,
                                       const Queue& queue) {
  constexpr BlockLauncher* kByKind[] = {launch_two_level_dot, launch_two_level_staged, launch_two_level_prepared};
  kByKind[static_cast<int>(kind_of(kGemmTiles[choice.tile]))](choice, geometry, args, queue);
}

void launch_prepare_x(const Geometry& geometry, const PrepareArgs& args, const Queue& queue) {
  launch<prepare_x>(geometry, args, queue);
}

}  // namespace vllm_rocm

VLLM_ROCM_DEQUANTIZE_KERNELS(TwoLevelFormat, two_level_)
