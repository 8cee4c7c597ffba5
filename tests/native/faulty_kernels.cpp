// Kernels with one fault each. Runs the one named on the command line, and prints what the simulator says of it.
#include <cstdio>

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

}  // namespace vllm_rocm

int main(int, char** arguments) {
  using namespace vllm_rocm;
  const std::string_view fault = arguments[1];
  const Geometry geometry{1, fault == "grid" ? 65536 : 1, fault == "bound" ? 256 : 128, fault == "cap" ? 65540 : 512};
  try {
    for (const bool reverse : {false, true}) {
      float out = 0;
      sim::reverse_waves() = reverse;
      launch<faulty>(geometry, {fault, &out}, {0, *find_arch("gfx1100"), nullptr});
      std::printf(out == out ? "%g " : "NaN ", out);
    }
  } catch (const std::exception& error) {
    std::printf("%s", error.what());
  }
}
