#include <hip/hip_runtime_api.h>

#include <stdexcept>

#include "platform/device.h"

namespace vllm_rocm::vendor {
namespace {

void check(hipError_t error, const char* call) {
  if (error == hipSuccess) {
    return;
  }
  const std::string message = std::string(call) + " failed: " + hipGetErrorString(error);
  static_cast<void>(hipGetLastError());  // Or torch would report it again, against its own next launch.
  throw std::runtime_error(message);
}

}  // namespace

Facts query(int device) {
  // ROCm 6 changed this struct. Its headers rename the struct and the function together, so the two always match.
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, device), "hipGetDeviceProperties");
  return {properties.gcnArchName, properties.multiProcessorCount};
}

int device_count() {
  int count = 0;
  check(hipGetDeviceCount(&count), "hipGetDeviceCount");
  return count;
}

int current_device() {
  int device = 0;
  check(hipGetDevice(&device), "hipGetDevice");
  return device;
}

void set_device(int device) { check(hipSetDevice(device), "hipSetDevice"); }

void launch(const void* entry, const Grid& grid, const Geometry& geometry, void* stream, void** arguments) {
  check(hipLaunchKernel(entry, dim3(grid.x, grid.y, grid.z), dim3(geometry.threads), arguments, geometry.lds_bytes,
                        static_cast<hipStream_t>(stream)),
        "hipLaunchKernel");
}

}  // namespace vllm_rocm::vendor
