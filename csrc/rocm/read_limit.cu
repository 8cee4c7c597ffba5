#include "read_limit.h"

#include "kernels/read_only.h"
#include "platform/launch.h"

namespace vllm_rocm {

void launch_read(const ReadArgs& args, const Queue& queue) {
  launch<read_only>(plan_read(args.runs, args.rounds), args, queue);
}

}  // namespace vllm_rocm
