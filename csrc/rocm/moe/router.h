// A decoder's RMSNorm and its router's product in one launch. The experts need the normalised X, which a GEMM's
// prologue keeps to itself, and the choice between them needs logits in fp32.
//
// A workgroup has one token and a few rows of W. The last of a token's workgroups to finish chooses its experts.
#pragma once

#include "gemm/few_rows.h"
#include "moe/select.h"
#include "platform/handoff.h"
#include "platform/launch.h"

namespace vllm_rocm {

template <class T, class Weight>
struct router_logits {
  using Args = RouterArgs;
  static constexpr int kMaxThreads = kMaxRouterThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const char* x = args.x.data + block.split * args.x.stride;
    float* const logits = args.logits + block.split * args.rows;
    const int first_row = block.index * kFewRows;
    const auto row_of = [&](int r) INLINE_LAMBDA {
      return first_row + r < args.experts ? args.w.data + (first_row + r) * args.w.stride : args.last_row;
    };
    const auto rows = FewRows<G>::template multiply<T, Weight>(x, args.norm, args.width, args.threads, row_of);
    if (const int row = first_row + thread_index(); thread_index() < kFewRows && row < args.rows) {
      const float bias = args.bias && row < args.experts ? Elements<Weight, 1>::read(args.bias, row)[0] : 0.0f;
      store_partial(logits + row, rows.result(thread_index()) * args.logit_scale + bias);
    }
    const auto finish = [&]() INLINE_LAMBDA {
      if (block.index == 0 && args.norm.weight) {
        store_normed(args, x, rows.rstd(), args.normed + size_t{args.width} * sizeof(T) * block.split);
      }
    };
    if (!args.counters) {
      finish();
      return;
    }
    const SelectArgs& select = reread_arguments(args).select;
    const float bias = select_experts::bias_of(select);
    int* const verdict = lds<int>() + 2 * args.threads;  // After the choice's buffers.
    if (is_last_to_finish(args.counters + block.split, (args.rows + kFewRows - 1) / kFewRows, verdict, finish)) {
      select_experts::choose<G>(select, block.split, load_partial<float>(logits + select_experts::read_at(select)),
                                bias);
    }
  }

 private:
  using Vector = Elements<T, 8>;

  static DEVICE void store_normed(const Args& args, const char* x, float rstd, char* normed) {
    for (uint32_t at = 8 * thread_index(); at < args.width; at += 8 * args.threads) {
      const Vector values = Vector::read(x, at);
      const Vector weight = Vector::read(args.experts_norm_weight, at);
      const auto element = [&](int i)
                               INLINE_LAMBDA { return values[i] * rstd * (weight[i] + args.norm.weight_offset); };
      Vector::from(element).write(normed, at);
    }
  }
};

}  // namespace vllm_rocm
