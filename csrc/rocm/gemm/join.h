// Does what a fused launch would for products that the BLAS has made: puts them side by side or gates one by the
// other, and adds the residual. It also puts the columns of an X in the order of an act-order weight's.
#pragma once

#include "gemm/epilogue.h"
#include "platform/elements.h"

namespace vllm_rocm {

// A thread has N adjacent columns of one token.
template <class T, int N>
struct join_products {
  using Args = JoinArgs;
  static constexpr int kMaxThreads = kJoinThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Values = Elements<T, N>;
    const uint32_t token = args.token_blocks.divide(block.index);
    const uint32_t column = ((block.index - token * args.token_blocks.value) * kJoinThreads + thread_index()) * N;
    if (column >= args.columns) {
      return;
    }
    const uint32_t source = N == 1 && args.order ? min_of<uint32_t>(args.order[column], args.columns - 1) : column;
    const char* from = args.parts[0].data + token * args.parts[0].stride;
    uint32_t at = source;
    UNROLL
    for (int i = 1; i < kMaxParts; ++i) {
      const bool is_reached = source >= args.first_columns[i];
      from = is_reached ? args.parts[i].data + token * args.parts[i].stride : from;
      at = is_reached ? source - args.first_columns[i] : at;
    }
    const bool is_gated = args.activation != Activation::kNone;
    const size_t row = size_t{token} * args.columns * sizeof(T);
    const Values first = Values::read(from, at);
    const Values up = is_gated ? Values::read(args.parts[1].data + token * args.parts[1].stride, at) : Values{};
    const Values residual = args.residual ? Values::read(args.residual + row, column) : Values{};
    const auto result = [&](int i) INLINE_LAMBDA {
      const float value = is_gated ? activated(args.activation, first[i]) * up[i] : first[i];
      return args.residual ? value + residual[i] : value;
    };
    Values::from(result).write(args.out + row, column);
  }
};

}  // namespace vllm_rocm
