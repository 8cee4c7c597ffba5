// Reads a buffer and does nothing with it. No kernel over those bytes can take less time.
#include "bandwidth/launch.h"

#include "platform/launch.h"
#include "platform/memory.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct read_only {
  using Args = ReadArgs;
  static constexpr int kMaxThreads = kReadThreads;
  static constexpr bool kUsesMatrix = false;

  // A thread whose words XOR to this stores it, which keeps the loads alive and lets a test see that they happen.
  static constexpr uint32_t kMarker = 0x5eed1e55;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    int64_t at = int64_t{block.index} * args.iterations * (kReadDepth * kReadThreads) + thread_index();
    uint32_t folded = 0;
    NO_UNROLL
    for (int iteration = 0; iteration < args.iterations; ++iteration) {
      Bytes16 vectors[kReadDepth] = {};
      UNROLL
      for (int d = 0; d < kReadDepth; ++d) {
        if (at < args.vectors) {
          vectors[d] = load_streaming<true>(args.data + at * 16);
        }
        at += kReadThreads;
      }
      UNROLL
      for (int d = 0; d < kReadDepth; ++d) {
        const Bytes16& vector = vectors[d];
        folded ^= vector.word[0] ^ vector.word[1] ^ vector.word[2] ^ vector.word[3];
      }
    }
    if (folded == kMarker) {
      *args.witness = folded;
    }
  }
};

void launch_read(const ReadArgs& args, const Queue& queue) {
  launch<read_only>(plan_read(args.vectors, args.iterations), args, queue);
}

}  // namespace vllm_rocm
