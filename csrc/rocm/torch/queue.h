// Finds the device and the stream on which a tensor's kernels run.
#pragma once

#include "platform/device.h"
#include "torch/argument.h"

namespace vllm_rocm {

// The tensor's device and that device's current stream, or the simulated arch. Refuses what this build can't run.
Queue queue_for(const Argument& tensor);

}  // namespace vllm_rocm
