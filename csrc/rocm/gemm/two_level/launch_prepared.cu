#include "gemm/two_level/launch.h"

namespace vllm_rocm {

void launch_two_level_prepared(const GemmChoice& choice, const Geometry& geometry, const BlockArgs& args,
                               const Queue& queue) {
  launch_kind<TwoLevelKind::kPrepared, two_level_prepared_gemm>(choice, geometry, args, queue);
}

}  // namespace vllm_rocm
