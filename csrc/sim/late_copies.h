// One thread's copies into LDS that are on their way. Each lands as late as it may, at the wait that covers it, and
// its destination holds NaN until then.
#pragma once

#include <cstring>
#include <vector>

namespace vllm_rocm::sim {

class LateCopies {
 public:
  // A null `from` gives zeros.
  void begin(char* to, const char* from) {
    Copy& copy = pending_.emplace_back(Copy{to, group_, {}});
    if (from) {
      std::memcpy(copy.bytes, from, sizeof copy.bytes);
    }
    std::memset(to, 0xff, sizeof copy.bytes);
  }

  void end_group() { ++group_; }

  void land_all_but_groups(int latest) {
    size_t count = 0;
    while (count < pending_.size() && pending_[count].group < group_ - latest) {
      ++count;
    }
    land(count);
  }

  void land_all_but_copies(size_t latest) { land(pending_.size() > latest ? pending_.size() - latest : 0); }

  void forget() {
    pending_.clear();
    group_ = 0;
  }

 private:
  struct Copy {
    char* to;
    int group;
    char bytes[16];
  };

  void land(size_t count) {
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(pending_[i].to, pending_[i].bytes, sizeof pending_[i].bytes);
    }
    pending_.erase(pending_.begin(), pending_.begin() + count);
  }

  std::vector<Copy> pending_;
  int group_ = 0;
};

}  // namespace vllm_rocm::sim
