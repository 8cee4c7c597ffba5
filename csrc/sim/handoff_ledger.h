// Checks one launch's handoffs against the memory model, since a CPU would hide a missing fence. A thread may load
// another workgroup's partial result only at the end of this chain:
//
//   the store, a barrier, a release, a count  |  a later count of that counter, an acquire, a barrier, the load
//
// A barrier is needed only between two threads.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

namespace vllm_rocm::sim {

// Where a thread is in its program.
struct Moment {
  int64_t workgroup;
  int thread;
  int barriers;  // Those that it has passed, of the kind that orders global memory.
};

class HandoffLedger {
 public:
  void store(const Moment& now, const void* address, size_t bytes) {
    const std::lock_guard lock(mutex_);
    const Event event = happen(now);
    for_each_half(address, bytes, [&](std::optional<Event>& half) { half = event; });
  }

  // Says what is wrong with a load, or returns null.
  const char* fault_of_load(const Moment& now, const void* address, size_t bytes) {
    const std::lock_guard lock(mutex_);
    const Event load = happen(now);
    const char* fault = nullptr;
    for_each_half(address, bytes, [&](const std::optional<Event>& half) {
      if (!fault) {
        fault = half ? missing_link(*half, load) : "a load of a partial result that nobody has stored";
      }
    });
    return fault;
  }

  void release(const Moment& now) {
    const std::lock_guard lock(mutex_);
    workgroups_[now.workgroup].releases.push_back(happen(now));
  }

  void acquire(const Moment& now) {
    const std::lock_guard lock(mutex_);
    workgroups_[now.workgroup].acquires.push_back(happen(now));
  }

  int count(const Moment& now, int* counter) {
    const std::lock_guard lock(mutex_);
    workgroups_[now.workgroup].counts.push_back({happen(now), counter});
    return (*counter)++;
  }

  void reset(int* counter) {
    const std::lock_guard lock(mutex_);
    *counter = 0;
  }

  // For the end of the launch.
  bool are_counters_zero() const {
    for (const auto& [index, workgroup] : workgroups_) {
      for (const Count& count : workgroup.counts) {
        if (*count.counter) {
          return false;
        }
      }
    }
    return true;
  }

 private:
  struct Event : Moment {
    int64_t time;

    bool is_earlier_in_thread_of(const Event& other) const { return thread == other.thread && time < other.time; }
    bool happens_before(const Event& other) const {
      return is_earlier_in_thread_of(other) || barriers < other.barriers;
    }
  };

  struct Count : Event {
    const int* counter;
  };

  struct Workgroup {
    std::vector<Event> releases;
    std::vector<Count> counts;
    std::vector<Event> acquires;
  };

  Event happen(const Moment& now) { return {now, ++time_}; }

  // Calls f with the latest store to each two bytes.
  template <class F>
  void for_each_half(const void* address, size_t bytes, F f) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(address);
    for (uintptr_t at = first; at < first + bytes; at += 2) {
      f(stores_[at / 16][at % 16 / 2]);
    }
  }

  const char* missing_link(const Event& store, const Event& load) {
    if (store.workgroup == load.workgroup) {
      return store.happens_before(load) ? nullptr : "a load of a partial result with no barrier after its store";
    }
    const char* fault = "a load of a partial result whose workgroup has not counted before this one";
    const Workgroup& writer = workgroups_[store.workgroup];
    const Workgroup& reader = workgroups_[load.workgroup];
    for (const Count& theirs : writer.counts) {
      for (const Count& ours : reader.counts) {
        if (theirs.counter == ours.counter && theirs.time < ours.time) {
          fault = missing_release(writer, store, theirs);
          fault = fault ? fault : missing_acquire(reader, ours, load);
        }
        if (!fault) {
          return nullptr;
        }
      }
    }
    return fault;
  }

  static const char* missing_release(const Workgroup& writer, const Event& store, const Count& count) {
    const char* fault = "a load of a partial result with no release before its count";
    for (const Event& release : writer.releases) {
      if (release.is_earlier_in_thread_of(count)) {
        if (store.happens_before(release)) {
          return nullptr;
        }
        fault = "a load of a partial result with no barrier between its store and the release";
      }
    }
    return fault;
  }

  static const char* missing_acquire(const Workgroup& reader, const Count& count, const Event& load) {
    const char* fault = "a load of a partial result with no acquire after the count";
    for (const Event& acquire : reader.acquires) {
      if (count.is_earlier_in_thread_of(acquire)) {
        if (acquire.happens_before(load)) {
          return nullptr;
        }
        fault = "a load of a partial result with no barrier after the acquire";
      }
    }
    return fault;
  }

  std::mutex mutex_;
  int64_t time_ = 0;
  std::unordered_map<uintptr_t, std::array<std::optional<Event>, 8>> stores_;
  std::unordered_map<int64_t, Workgroup> workgroups_;
};

}  // namespace vllm_rocm::sim
