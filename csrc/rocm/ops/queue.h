// From a tensor to the place where its kernels run.
#pragma once

#include "ops/argument.h"
#include "platform/device.h"

namespace vllm_rocm {

// The tensor's device and that device's current stream, or the simulated arch. Refuses what this build can't run.
Queue queue_for(const Argument& tensor);

}  // namespace vllm_rocm
