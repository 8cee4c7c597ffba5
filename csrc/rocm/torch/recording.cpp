// The C functions by which vllm_rocm/_decode/replay/launch_list.py lends memory to ops, and records and starts their
// launches.
#include "torch/recording.h"

#include <map>
#include <memory>
#include <span>
#include <utility>

#include "platform/launch_list.h"
#include "torch/argument.h"

namespace vllm_rocm {
namespace {

constexpr int kMostAllocations = 8;  // Of one call.

struct Recording {
  LaunchList launches;
  std::unique_ptr<Graph> graph;
  // By an allocation's place in its call and by its size. No call outlives the next one's start, so they all share it.
  std::map<std::pair<int, int64_t>, Tensor> scratch;
};

struct CallMemory {
  char* base = nullptr;
  int64_t offsets[kMostAllocations] = {};  // Negative for scratch memory.
  int lent = 0;
  const void* addresses[kMostAllocations] = {};
  int64_t sizes[kMostAllocations] = {};
  unsigned allocations = 0;
  Recording* recording = nullptr;
};

thread_local CallMemory call;

// Returns null, or the message of the exception.
template <class F>
const char* failure_of(const F& f) {
  thread_local std::string message;
  try {
    f();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

void* lent_address(int64_t bytes, bool on_gpu, int device_index) {
  const unsigned index = call.allocations;
  if (index < static_cast<unsigned>(call.lent) && call.offsets[index] >= 0) {
    return call.base + call.offsets[index];
  }
  if (!call.recording || bytes == 0) {
    return nullptr;
  }
  auto& scratch = call.recording->scratch;
  const std::pair<int, int64_t> key{index, bytes};
  if (!scratch.contains(key)) {
    const int64_t floats = ceil_div(bytes, 4);
    scratch.emplace(key, new_tensor("a recorded launch", {&floats, 1}, DType::kF32, on_gpu, device_index, nullptr));
  }
  return scratch.at(key).mutable_data_ptr();
}

void note_allocation(const void* address, int64_t bytes) {
  const unsigned index = call.allocations++ % kMostAllocations;
  call.addresses[index] = address;
  call.sizes[index] = bytes;
}

}  // namespace vllm_rocm

using vllm_rocm::call;
using vllm_rocm::Recording;

#pragma GCC visibility push(default)

// Starts a call. Its first `count` allocations lie at these offsets from `base`.
extern "C" void vllm_rocm_lend(char* base, const int64_t* offsets, int count) {
  call.base = base;
  call.lent = std::min(count, vllm_rocm::kMostAllocations);
  std::copy_n(offsets, call.lent, call.offsets);
  call.allocations = 0;
}

// Which of the call's allocations has this address, or -1.
extern "C" int vllm_rocm_allocation_at(const void* address) {
  const std::span made(call.addresses, std::min<unsigned>(call.allocations, vllm_rocm::kMostAllocations));
  const auto found = std::find(made.rbegin(), made.rend(), address);
  return static_cast<int>(made.rend() - found) - 1;
}

// The size of one of the call's allocations, or -1 after the last.
extern "C" int64_t vllm_rocm_allocation_bytes(unsigned index) {
  return index < std::min<unsigned>(call.allocations, vllm_rocm::kMostAllocations) ? call.sizes[index] : -1;
}

extern "C" Recording* vllm_rocm_new_recording() { return new Recording; }
extern "C" void vllm_rocm_delete_recording(Recording* recording) { delete recording; }

// Null ends the recording. Returns the one that was under way.
extern "C" Recording* vllm_rocm_record_into(Recording* recording) {
  vllm_rocm::recording_list = recording ? &recording->launches : nullptr;
  return std::exchange(call.recording, recording);
}

extern "C" const char* vllm_rocm_make_graph(Recording* recording) {
  return vllm_rocm::failure_of([&] { recording->graph = std::make_unique<vllm_rocm::Graph>(recording->launches); });
}

extern "C" const char* vllm_rocm_start_graph(const Recording* recording, void* stream) {
  return vllm_rocm::failure_of([&] { recording->graph->start(stream); });
}

extern "C" const char* vllm_rocm_start_launches(const Recording* recording, void* stream) {
  return vllm_rocm::failure_of([&] { start_one_by_one(recording->launches, stream); });
}

#pragma GCC visibility pop
