// Writes quantized weights out as 16-bit floats of type T, for the BLAS. A thread takes one word.
#pragma once

#include "gemm/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

template <class Format, class T>
struct DequantizeKernel {
  using Args = DequantizeArgs;
  static constexpr int kMaxThreads = kDequantizeThreads;
  static constexpr bool kUsesMatrix = false;
  static_assert(Format::kLoadWords == 1 && Format::kWeightsPerWord == 8 && !Format::kNeedsXSum);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const uint32_t row = block.index / args.blocks_per_row;
    const uint32_t word = (block.index - row * args.blocks_per_row) * kDequantizeThreads + thread_index();
    if (word >= static_cast<uint32_t>(args.words)) {
      return;
    }
    const typename Format::Row w(args.w, args.groups, row, false, false);
    const auto packed = w.template words<false>(4 * word, 0);
    const auto decoder = w.decoder(args.groups, w.group(args.groups, word));
    const Elements<typename Format::Activation, 8> unscaled{{decoder.vector(packed, 0)}};
    const auto values = Elements<T, 8>::from([&](int i) INLINE_LAMBDA { return decoder.scaled(unscaled[i], 0.0f); });
    values.write(args.out + int64_t{row} * args.words * 16, 8 * word);
  }
};

}  // namespace vllm_rocm
