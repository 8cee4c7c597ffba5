// Reads a buffer and does nothing with it: the least time that any kernel over those bytes can take.
#pragma once

#include "platform/memory.h"
#include "platform/wave.h"
#include "read_limit.h"

namespace vllm_rocm {

struct read_only {
  using Args = ReadArgs;
  static constexpr int kMaxThreads = kReadThreads;
  static constexpr bool kUsesMatrix = false;

  // A thread whose words XOR to this stores it, which keeps the loads alive and lets a test see that they happen.
  static constexpr uint32_t kMarker = 0x5eed1e55;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    int64_t at = int64_t{block.index} * args.rounds * (kReadDepth * kReadThreads) + thread_index();
    uint32_t folded = 0;
    NO_UNROLL
    for (int round = 0; round < args.rounds; ++round) {
      Bytes16 runs[kReadDepth] = {};
      UNROLL
      for (int d = 0; d < kReadDepth; ++d, at += kReadThreads) {
        if (at < args.runs) runs[d] = load_streaming<true>(args.data + at * 16);
      }
      UNROLL
      for (const Bytes16& run : runs) folded ^= run.word[0] ^ run.word[1] ^ run.word[2] ^ run.word[3];
    }
    if (folded == kMarker) *args.witness = folded;
  }
};

}  // namespace vllm_rocm
