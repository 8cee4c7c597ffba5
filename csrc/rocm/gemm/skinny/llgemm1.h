// y = W x for one token.
//
//   first stage     a thread takes 8 of k for each of the workgroup's rows; each wave's sums go to LDS[row][wave]
//   second stage    16 lanes a row add up that row's waves
#pragma once

#include "gemm/launch.h"
#include "platform/packed.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct Llmm1Args {
  GemmArgs gemm;
  int threads;
};

template <class T, int BlockRows>
struct LLGemm1_kernel {
  using Args = Llmm1Args;
  static constexpr int kMaxThreads = kLlmm1MaxThreads;
  static constexpr bool kUsesMatrix = false;

  // A full workgroup leaves a thread 64 registers on gfx906, so it can't hold 16 rows' loads at once.
  static constexpr int kBatch = min_of(BlockRows, 4);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const GemmArgs& gemm = args.gemm;
    const int first_row = static_cast<int>(block.index) * BlockRows;
    const int waves = args.threads / G::kWave;
    float* wave_sums = lds<float>();

    NO_UNROLL
    for (int batch = 0; batch < BlockRows; batch += kBatch) {
      float sums[1][kBatch] = {};
      NO_UNROLL
      for (int vector = thread_index(); vector < gemm.k / 8; vector += args.threads) {
        const uint32_t offset = vector * 16u;
        Bytes16 w[kBatch];
        UNROLL
        for (int r = 0; r < kBatch; ++r) {
          const int row = min_of(first_row + batch + r, gemm.out.m - 1);
          w[r] = load_streaming<true>(gemm.w.data + row * gemm.w.stride + offset);
        }
        const Bytes16 x[] = {load<Bytes16>(gemm.x.data + offset)};
        scheduling_barrier();
        add_products<T>(sums, w, x);
      }
      UNROLL
      for (int r = 0; r < kBatch; ++r) {
        const float sum = sum_over_lanes<G>(sums[0][r]);
        if (lane_index<G>() == 0) {
          wave_sums[(batch + r) * waves + wave_index<G>()] = sum;
        }
      }
    }
    block_barrier();

    if (wave_index<G>() * G::kWave >= BlockRows * kLlmm1LanesPerRow) {
      return;
    }
    const int r = thread_index() / kLlmm1LanesPerRow;
    const int wave = thread_index() % kLlmm1LanesPerRow;
    float sum = 0.0f;
    if (r < BlockRows && wave < waves) {
      sum = wave_sums[r * waves + wave];
    }
    // Wave32 has up to 32 waves for these 16 lanes.
    if (r < BlockRows && wave + kLlmm1LanesPerRow < waves) {
      sum += wave_sums[r * waves + wave + kLlmm1LanesPerRow];
    }
    sum = sum_over_lanes<G, kLlmm1LanesPerRow>(sum);
    if (wave == 0 && r < BlockRows && first_row + r < gemm.out.m) {
      gemm.out.y[first_row + r] = narrow<T>(sum).bits;
    }
  }
};

}  // namespace vllm_rocm
