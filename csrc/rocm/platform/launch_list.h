// Launches that were recorded with their arguments, to be started again as they are or as one graph.
//
// The graph is built through the runtime's own API. Capturing a stream would lock other threads out of the card.
#pragma once

#include <cstring>
#include <typeinfo>
#include <vector>

#include "platform/device.h"

namespace vllm_rocm {

struct RecordedLaunch {
  using Start = void (*)(const Geometry&, const void* args, const Queue&);

  template <class Args>
  RecordedLaunch(const std::type_info& kernel, Start start, const void* entry, const Geometry& geometry,
                 const Args& args, const Queue& queue)
      : kernel(&kernel), start(start), entry(entry), geometry(geometry), queue(queue), args(sizeof args) {
    std::memcpy(this->args.data(), &args, sizeof args);
  }

  const std::type_info* kernel;
  Start start;
  const void* entry;  // Null in the simulator.
  Geometry geometry;
  Queue queue;
  std::vector<char> args;
};

using LaunchList = std::vector<RecordedLaunch>;

// While this is set, the thread's launches are added to it, and not started.
inline thread_local LaunchList* recording_list = nullptr;

// A list's launches, each after the one before it. The simulator has no graphs, and starts them one by one.
class Graph {
 public:
  explicit Graph(const LaunchList& launches);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  void start(void* stream) const;

 private:
  const LaunchList& launches_;
  [[maybe_unused]] void* executable_ = nullptr;
};

inline void start_one_by_one(const LaunchList& launches, void* stream) {
  for (const RecordedLaunch& launch : launches) {
    Queue queue = launch.queue;
    queue.stream = stream;
    launch.start(launch.geometry, launch.args.data(), queue);
  }
}

}  // namespace vllm_rocm
