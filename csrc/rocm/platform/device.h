// Devices and streams, the same for every vendor.
#pragma once

#include <optional>
#include <string>

#include "platform/arch.h"
#include "platform/geometry.h"

namespace vllm_rocm {

struct Device {
  int index = 0;
  std::string arch_name;     // As the driver reports it, less its feature suffixes.
  std::optional<Arch> arch;  // With this card's compute units. Empty unless the library holds code for it.
};

// Asks the driver once for each index.
const Device& device_at(int index);

// Where launches go: a device and one of its streams.
struct Queue {
  int device;
  Arch arch;
  void* stream;
};

// The architectures that this library was compiled for, separated by spaces.
const char* built_archs();

// Launches `entry` on the queue's device, and leaves the thread's current device as it was.
void launch_entry(const void* entry, const Geometry& geometry, const Queue& queue, void** arguments);

// What each vendor's runtime provides. A failure throws.
namespace vendor {

struct Facts {
  std::string arch_name;
  int multiprocessors;
};

Facts query(int device);
int device_count();
int current_device();
void set_device(int device);
void launch(const void* entry, const Grid& grid, const Geometry& geometry, void* stream, void** arguments);

// A graph is described node by node, each after the one before it, and then made into an executable.
void* new_graph();
void* add_node(void* graph, void* previous, const void* entry, const Grid& grid, const Geometry& geometry,
               void** arguments);
void* instantiate(void* graph);
void delete_graph(void* graph) noexcept;
void start_executable(void* executable, void* stream);
void delete_executable(void* executable) noexcept;

}  // namespace vendor

}  // namespace vllm_rocm
