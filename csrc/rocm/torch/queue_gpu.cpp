#include "torch/queue.h"

// Weak, because only a GPU build of torch has it. ROCm's torch gives it the same name.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace vllm_rocm {

// The hip-host build passes CPU tensors to an emulator that stands in for the HIP runtime.
constexpr bool kOnHost = std::string_view(VLLM_ROCM_TARGET) == "hip-host";

Queue queue_for(const Argument& tensor) {
  if (tensor.on_gpu() == kOnHost) {
    tensor.reject("is on device ", tensor.device(), "; this ", VLLM_ROCM_TARGET, " build takes ",
                  kOnHost ? "CPU" : "GPU", " tensors");
  }
  const Device& device = device_at(tensor.device_index());
  if (!device.arch) {
    tensor.reject("is on a ", device.arch_name, " device, and vllm_rocm was built for ", built_archs(),
                  "; reinstall it with this arch in PYTORCH_ROCM_ARCH");
  }
  void* stream = nullptr;
  if (!kOnHost && (!aoti_torch_get_current_cuda_stream ||
                   aoti_torch_get_current_cuda_stream(device.index, &stream) != AOTI_TORCH_SUCCESS)) {
    refuse(tensor.op(), "torch did not give the current stream of ", tensor.device());
  }
  return {device.index, *device.arch, stream};
}

}  // namespace vllm_rocm

// Writes the device's arch name and returns its compute units: 0 if that arch was not built, -1 if the query failed.
extern "C" __attribute__((visibility("default"))) int vllm_rocm_device(int index, char* name, size_t capacity) {
  try {
    const vllm_rocm::Device& device = vllm_rocm::device_at(index);
    std::snprintf(name, capacity, "%s", device.arch_name.c_str());
    return device.arch ? device.arch->compute_units : 0;
  } catch (const std::exception& error) {
    std::snprintf(name, capacity, "%s", error.what());
    return -1;
  }
}
