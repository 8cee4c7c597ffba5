#pragma once

#include "plan/read_limit.h"
#include "platform/device.h"

namespace vllm_rocm {

struct ReadArgs {
  const char* data;
  int64_t runs;  // Of 16 bytes.
  int rounds;
  uint32_t* witness;
};

void launch_read(const ReadArgs& args, const Queue& queue);

}  // namespace vllm_rocm
