// Kernels with one fault each. Runs the one named on the command line, and prints what the simulator says of it.
// With a second argument, the fault is one of a handoff.
#include <cstdio>

#include "platform/handoff.h"
#include "platform/launch.h"
#include "platform/lds_copy.h"
#include "platform/mma.h"

namespace vllm_rocm {

struct faulty {
  struct Args {
    std::string_view fault;
    float* out;
  };
  static constexpr int kMaxThreads = 128;
  static constexpr bool kUsesMatrix = true;
  template <class G>
  static constexpr bool kRunsOn = G::kSimd.has_matrix();

  template <class G>
  static void run(const Args& args, Block) {
    const int thread = thread_index();
    float* shared = lds<float>();
    shared[args.fault == "overrun" ? 2 * thread : thread] = static_cast<float>(thread);
    if (args.fault == "deadlock" && wave_index<G>() == 1) {
      return;
    }
    if (args.fault == "divergence" && thread % 2) {
      sum_over_lanes<G>(1.0f);
    }
    if (args.fault == "misaligned") {
      load<Bytes16>(shared + 1);
    }
    if (args.fault == "mirror") {
      typename MatrixTile<G>::Acc acc{};
      typename MatrixTile<G>::Operand operand{};
      operand.vector[0][0].word[0] = thread;
      MatrixTile<G>::template multiply_add<f16>(acc, operand, operand);
    }
    if (args.fault.ends_with("copy") && thread == 127) {
      alignas(16) static const float kValues[] = {124, 125, 126, 127};
      copy_async<false>(reinterpret_cast<char*>(shared + 124), reinterpret_cast<const char*>(kValues), true);
      args.fault == "late copy" ? wait_for_lds_loads<1>() : wait_for_lds_loads<0>();
    }
    if (args.fault != "race") {
      block_barrier();
    }
    if (thread == 0) {
      *args.out = shared[127];
    }
  }
};

// Each thread of three workgroups stores a number, and one thread of the last workgroup adds them.
struct faulty_handoff {
  struct Args {
    std::string_view fault;
    float* partials;
    int* counter;
    float* out;
  };
  static constexpr int kMaxThreads = 128;
  static constexpr bool kUsesMatrix = false;
  static constexpr int kWorkgroups = 3;
  static constexpr int kPartials = kWorkgroups * kMaxThreads;

  template <class G>
  static void run(const Args& args, Block block) {
    const int mine = block.index * kMaxThreads + thread_index();
    if (args.fault != "no store" || mine != 200) {
      store_partial(args.partials + mine, static_cast<float>(mine));
    }
    const bool merges =
        args.fault == "none" ? is_last_to_finish(args.counter, kWorkgroups, lds<int>()) : is_last_with_fault(args);
    if (merges && thread_index() == 100) {
      for (int i = 0; i < kPartials; ++i) {
        *args.out += load_partial<float>(args.partials + i);
      }
    }
  }

  static bool is_last_with_fault(const Args& args) {
    if (args.fault == "LDS barrier before the count") {
      block_barrier();
    } else if (args.fault != "no barrier before the count") {
      global_memory_barrier();
    }
    if (thread_index() == 0) {
      if (args.fault != "no release" && args.fault != "late release") {
        handoff::release();
      }
      if (args.fault == "early acquire") {
        handoff::acquire();
      }
      *lds<int>() = handoff::count(args.counter) == kWorkgroups - 1;
      if (args.fault == "late release") {
        handoff::release();
      }
      if (args.fault != "no acquire" && args.fault != "early acquire") {
        handoff::acquire();
      }
      if (*lds<int>() && args.fault != "no reset") {
        handoff::reset(args.counter);
      }
    }
    args.fault == "LDS barrier after the count" ? block_barrier() : global_memory_barrier();
    return *lds<int>();
  }
};

}  // namespace vllm_rocm

int main(int count, char** arguments) {
  using namespace vllm_rocm;
  const std::string_view fault = arguments[1];
  const Geometry geometry{1, fault == "grid" ? 65536 : 1, fault == "bound" ? 256 : 128, fault == "cap" ? 65540 : 512};
  const Queue queue{0, *find_arch("gfx1100"), nullptr};
  float partials[faulty_handoff::kPartials];
  int counter = 0;
  try {
    for (const bool reverse : {false, true}) {
      float out = 0;
      sim::reverse_waves() = reverse;
      if (count > 2) {
        launch<faulty_handoff>({faulty_handoff::kWorkgroups, 1, 128, 4}, {fault, partials, &counter, &out}, queue);
      } else {
        launch<faulty>(geometry, {fault, &out}, queue);
      }
      std::printf(out == out ? "%g " : "NaN ", out);
    }
  } catch (const std::exception& error) {
    std::printf("%s", error.what());
  }
}
