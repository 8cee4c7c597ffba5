// Writes quantized weights out for the BLAS, as 16-bit floats of type T that are each rounded once.
#pragma once

#include "gemm/launch.h"
#include "platform/memory.h"
#include "platform/wave.h"

namespace vllm_rocm {

// A thread takes the same vector of kDequantizeRows rows, whose loads are in flight at once.
template <class Format, class T>
struct DequantizeKernel {
  using Args = DequantizeArgs;
  static constexpr int kMaxThreads = kDequantizeThreads;
  static constexpr bool kUsesMatrix = false;
  static_assert(Format::kVectorsPerLoad == 1);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const uint32_t row_block = block.index / args.blocks_per_row;
    const uint32_t vector = (block.index - row_block * args.blocks_per_row) * kDequantizeThreads + thread_index();
    if (vector >= args.vectors) {
      return;
    }
    const uint32_t first_row = row_block * kDequantizeRows;
    const uint32_t word = vector * Format::kLoadWords;
    Words<Format::kLoadWords> words[kDequantizeRows];
    typename Format::Decoder decoders[kDequantizeRows];
    UNROLL
    for (int r = 0; r < kDequantizeRows; ++r) {
      const typename Format::Row w(args.w, args.groups, min_of(first_row + r, args.rows - 1), false, false);
      words[r] = w.template words<false>(4 * word, 0);
      decoders[r] = w.decoder(args.groups, w.group(args.groups, word));
    }
    UNROLL
    for (int r = 0; r < kDequantizeRows; ++r) {
      const Bytes16 values = decoders[r].template dequantized<T>(words[r], 0);
      if (first_row + r < args.rows) {
        store(args.out + 16 * (int64_t{first_row + r} * args.vectors + vector), values);
      }
    }
  }
};

}  // namespace vllm_rocm
