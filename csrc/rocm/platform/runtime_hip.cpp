#include <hip/hip_runtime_api.h>

#include <stdexcept>

#include "platform/device.h"

// An emulator that stands in for the runtime may lack these.
#pragma weak hipGraphCreate
#pragma weak hipGraphAddKernelNode
#pragma weak hipGraphInstantiateWithFlags
#pragma weak hipGraphDestroy
#pragma weak hipGraphLaunch
#pragma weak hipGraphExecDestroy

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

void* new_graph() {
  if (!hipGraphCreate) {
    throw std::runtime_error("this HIP runtime has no graphs");
  }
  hipGraph_t graph = nullptr;
  check(hipGraphCreate(&graph, 0), "hipGraphCreate");
  return graph;
}

void* add_node(void* graph, void* previous, const void* entry, const Grid& grid, const Geometry& geometry,
               void** arguments) {
  hipKernelNodeParams parameters{};
  parameters.func = const_cast<void*>(entry);
  parameters.gridDim = dim3(grid.x, grid.y, grid.z);
  parameters.blockDim = dim3(geometry.threads);
  parameters.sharedMemBytes = geometry.lds_bytes;
  parameters.kernelParams = arguments;
  const auto before = static_cast<hipGraphNode_t>(previous);
  hipGraphNode_t node = nullptr;
  check(hipGraphAddKernelNode(&node, static_cast<hipGraph_t>(graph), before ? &before : nullptr, before ? 1 : 0,
                              &parameters),
        "hipGraphAddKernelNode");
  return node;
}

void* instantiate(void* graph) {
  hipGraphExec_t executable = nullptr;
  check(hipGraphInstantiateWithFlags(&executable, static_cast<hipGraph_t>(graph), 0), "hipGraphInstantiateWithFlags");
  return executable;
}

void delete_graph(void* graph) noexcept { static_cast<void>(hipGraphDestroy(static_cast<hipGraph_t>(graph))); }

void start_executable(void* executable, void* stream) {
  check(hipGraphLaunch(static_cast<hipGraphExec_t>(executable), static_cast<hipStream_t>(stream)), "hipGraphLaunch");
}

void delete_executable(void* executable) noexcept {
  static_cast<void>(hipGraphExecDestroy(static_cast<hipGraphExec_t>(executable)));
}

}  // namespace vllm_rocm::vendor
