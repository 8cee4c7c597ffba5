#pragma once

#include "bandwidth/plan.h"
#include "platform/device.h"

namespace vllm_rocm {

struct ReadArgs {
  const char* data;
  int64_t vectors;  // Of 16 bytes.
  int iterations;
  uint32_t* witness;
};

void launch_read(const ReadArgs& args, const Queue& queue);

}  // namespace vllm_rocm
