// The device layer over a stand-in runtime with three cards. Prints every call that reaches the runtime.
#include <cstdio>
#include <cstdlib>

#include "gemm/plan.h"
#include "platform/device.h"

namespace vllm_rocm::vendor {

static int current = 0;
static int counts = 0;

Facts query(int device) {
  std::printf("query %d\n", device);
  return std::vector<Facts>{{"gfx942:sramecc+:xnack-", 304}, {"gfx1030", 36}, {"gfx1100", 48}}.at(device);
}
int device_count() { return counts++ ? throw std::runtime_error("a broken context") : 3; }
int current_device() { return current; }
void set_device(int device) { current = device; }

void launch(const void*, const Grid&, const Geometry& geometry, void* stream, void**) {
  std::printf("launch on %d, stream %s, %d threads\n", current, static_cast<char*>(stream), geometry.threads);
  if (current == 1) {
    throw std::runtime_error("a failed launch");
  }
}

// The device layer links to these, and this program makes no graph.
void* new_graph() { std::abort(); }
void* add_node(void*, void*, const void*, const Grid&, const Geometry&, void**) { std::abort(); }
void* instantiate(void*) { std::abort(); }
void delete_graph(void*) noexcept { std::abort(); }
void start_executable(void*, void*) { std::abort(); }
void delete_executable(void*) noexcept { std::abort(); }

}  // namespace vllm_rocm::vendor

int main() {
  using namespace vllm_rocm;
  char streams[][2] = {"a", "b"};
  for (const int index : {1, 0, 1, 2}) {
    const Device& device = device_at(index);
    if (!device.arch) {
      std::printf("%s is not built\n", device.arch_name.c_str());
      continue;
    }
    try {
      launch_entry(nullptr, plan_llmm1(*device.arch, 4, 8, 2).geometry, {index, *device.arch, streams[index]}, nullptr);
    } catch (const std::runtime_error& error) {
      std::printf("%s\n", error.what());
    }
    std::printf("%d units, back on %d\n", device.arch->compute_units, vendor::current_device());
  }
}
