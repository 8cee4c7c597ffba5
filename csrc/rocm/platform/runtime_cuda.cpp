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

void allow_lds(const void* entry, const Geometry& geometry) {
  if (geometry.lds_bytes > kLdsWithoutOptIn) {
    // Always the card's maximum: a smaller value could land between another thread's opt-in and its launch.
    const int limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, current_device());
    check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), "cudaFuncSetAttribute");
  }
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
  allow_lds(entry, geometry);
  check(cudaLaunchKernel(entry, dim3(grid.x, grid.y, grid.z), dim3(geometry.threads), arguments, geometry.lds_bytes,
                         static_cast<cudaStream_t>(stream)),
        "cudaLaunchKernel");
}

void* new_graph() {
  cudaGraph_t graph = nullptr;
  check(cudaGraphCreate(&graph, 0), "cudaGraphCreate");
  return graph;
}

void* add_node(void* graph, void* previous, const void* entry, const Grid& grid, const Geometry& geometry,
               void** arguments) {
  allow_lds(entry, geometry);
  cudaKernelNodeParams parameters{};
  parameters.func = const_cast<void*>(entry);
  parameters.gridDim = dim3(grid.x, grid.y, grid.z);
  parameters.blockDim = dim3(geometry.threads);
  parameters.sharedMemBytes = geometry.lds_bytes;
  parameters.kernelParams = arguments;
  const auto before = static_cast<cudaGraphNode_t>(previous);
  cudaGraphNode_t node = nullptr;
  check(cudaGraphAddKernelNode(&node, static_cast<cudaGraph_t>(graph), before ? &before : nullptr, before ? 1 : 0,
                               &parameters),
        "cudaGraphAddKernelNode");
  return node;
}

void* instantiate(void* graph) {
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiateWithFlags(&executable, static_cast<cudaGraph_t>(graph), 0),
        "cudaGraphInstantiateWithFlags");
  return executable;
}

void delete_graph(void* graph) noexcept { static_cast<void>(cudaGraphDestroy(static_cast<cudaGraph_t>(graph))); }

void start_executable(void* executable, void* stream) {
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(executable), static_cast<cudaStream_t>(stream)),
        "cudaGraphLaunch");
}

void delete_executable(void* executable) noexcept {
  static_cast<void>(cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(executable)));
}

}  // namespace vllm_rocm::vendor
