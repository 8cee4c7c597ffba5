#include "platform/launch.h"
#include "sparse_pages/prepare.h"

namespace vllm_rocm {

void launch_prepare(const Geometry& geometry, const PrepareArgs& args, const Queue& queue) {
  launch<prepare_sparse>(geometry, args, queue);
}

}  // namespace vllm_rocm
