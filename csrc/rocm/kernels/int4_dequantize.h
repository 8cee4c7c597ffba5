// Writes int4 weights out as 16-bit floats, for the BLAS. A thread takes one word.
#pragma once

#include "kernels/elements.h"
#include "kernels/int4_unpack.h"
#include "platform/wave.h"

namespace vllm_rocm {

template <class T>
struct int4_dequantize {
  using Args = DequantizeArgs;
  static constexpr int kMaxThreads = kDequantizeThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const uint32_t row = block.index / args.blocks_per_row;
    const uint32_t at = (block.index - row * args.blocks_per_row) * kDequantizeThreads + thread_index();
    if (at >= static_cast<uint32_t>(args.words)) return;
    const Int4Row groups(args.groups, row, false);
    const uint32_t word = load<uint32_t>(args.w.data + row * args.w.stride + 4 * at);
    const Int4Group group = groups.fetch(at >> args.groups.words_log2);
    const Elements<f16, 8> steps{{Int4Unpacker<f16>{groups.zero(args.groups, group)}(word)}};
    const float scale = widen_half(group.scale, args.groups.scale_dtype);
    const auto values = Elements<T, 8>::from([&](int i) INLINE_LAMBDA { return steps[i] * scale; });
    values.write(args.out + int64_t{row} * args.words * 16, 8 * at);
  }
};

}  // namespace vllm_rocm
