// A decoder's RMSNorm and its router's product in one launch. The experts need the normalised X, which a GEMM's
// prologue keeps to itself, and the choice between them needs logits in fp32.
//
// A workgroup has one token and a few rows of W. Its threads split k, and rstd multiplies the finished sums.
#pragma once

#include "moe/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

template <class T, class Weight>
struct router_logits {
  using Args = RouterArgs;
  static constexpr int kMaxThreads = kRouterThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const char* x = args.x.data + block.split * args.x.stride;
    const int first_row = block.index * kRouterRows;
    float sums[kSums] = {};
    NO_UNROLL
    for (uint32_t at = 8 * thread_index(); at < args.width; at += 8 * kRouterThreads) {
      add_products(args, Vector::read(x, at), at, first_row, sums);
    }
    UNROLL
    for (int i = 0; i < kSums; ++i) {
      const float sum = sum_over_lanes<G>(sums[i]);
      if (lane_index<G>() == 0) {
        lds<float>()[wave_index<G>() * kSums + i] = sum;
      }
    }
    block_barrier();

    const float rstd = fast_rsqrt(total<G>(kSquares) * args.norm.inverse_k + args.norm.epsilon);
    if (const int row = first_row + thread_index(); thread_index() < kRouterRows && row < args.rows) {
      const float bias = args.bias && row < args.experts ? Elements<Weight, 1>::read(args.bias, row)[0] : 0.0f;
      args.logits[block.split * args.rows + row] = total<G>(thread_index()) * rstd + bias;
    }
    if (block.index == 0) {
      store_normed(args, x, rstd, args.normed + size_t{args.width} * sizeof(T) * block.split);
    }
  }

 private:
  using Vector = Elements<T, 8>;
  static constexpr int kSquares = kRouterRows;  // Their sum follows the rows'.
  static constexpr int kSums = kRouterRows + 1;

  static DEVICE void add_products(const Args& args, const Vector& x, uint32_t at, int first_row, float (&sums)[kSums]) {
    const Vector weight = Vector::read(args.norm.weight, at);
    UNROLL
    for (int r = 0; r < kRouterRows; ++r) {
      const char* row = first_row + r < args.experts ? args.w.data + (first_row + r) * args.w.stride : args.last_row;
      const auto w = Elements<Weight, 8>::read(row, at);
      UNROLL
      for (int i = 0; i < 8; ++i) {
        sums[r] += x[i] * (weight[i] + args.norm.weight_offset) * w[i];
      }
    }
    sums[kSquares] += sum_of_squares(x);
  }

  template <class G>
  static DEVICE float total(int i) {
    float sum = 0.0f;
    UNROLL
    for (int wave = 0; wave < kRouterThreads / G::kWave; ++wave) {
      sum += lds<float>()[wave * kSums + i];
    }
    return sum;
  }

  static DEVICE void store_normed(const Args& args, const char* x, float rstd, char* normed) {
    for (uint32_t at = 8 * thread_index(); at < args.width; at += 8 * kRouterThreads) {
      const Vector values = Vector::read(x, at);
      const Vector weight = Vector::read(args.norm.weight, at);
      const auto element = [&](int i)
                               INLINE_LAMBDA { return values[i] * rstd * (weight[i] + args.norm.weight_offset); };
      Vector::from(element).write(normed, at);
    }
  }
};

}  // namespace vllm_rocm
