#include <cuda_runtime_api.h>

#include <stdexcept>

#include "platform/device.h"

namespace vllm_rocm::vendor {
namespace {

constexpr int kLdsWithoutOptIn = 48 * kKiB;

void check(cudaError_t error, const char* call) {
  if (error == cudaSuccess) {
    return;
  }
  static_cast<void>(cudaGetLastError());
  throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(error));
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
  return value;
}

}  // namespace

Facts query(int device) {
  const int version =
      10 * attribute(cudaDevAttrComputeCapabilityMajor, device) + attribute(cudaDevAttrComputeCapabilityMinor, device);
  return {"sm_" + std::to_string(version), attribute(cudaDevAttrMultiProcessorCount, device)};
}

int device_count() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  return count;
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

void set_device(int device) { check(cudaSetDevice(device), "cudaSetDevice"); }

void launch(const void* entry, const Grid& grid, const Geometry& geometry, void* stream, void** arguments) {
  if (geometry.lds_bytes > kLdsWithoutOptIn) {
    // Always the card's maximum: a smaller value could land between another thread's opt-in and its launch.
    const int limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, current_device());
    check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), "cudaFuncSetAttribute");
  }
  check(cudaLaunchKernel(entry, dim3(grid.x, grid.y, grid.z), dim3(geometry.threads), arguments, geometry.lds_bytes,
                         static_cast<cudaStream_t>(stream)),
        "cudaLaunchKernel");
}

}  // namespace vllm_rocm::vendor
