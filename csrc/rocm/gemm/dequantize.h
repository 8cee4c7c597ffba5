// Writes quantized weights out for the BLAS, as 16-bit floats that are each rounded once.
#pragma once

#include "gemm/launch.h"
#include "gemm/tiled/weights.h"
#include "platform/wave.h"

namespace vllm_rocm {

// A workgroup has some steps of one row tile. Four neighbouring lanes share a row, and each has a vector of every
// chunk, so together they write adjacent bytes.
template <class Format, class T>
struct DequantizeKernel {
  using Args = DequantizeArgs;
  static constexpr int kMaxThreads = kDequantizeThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const uint32_t tile = block.index / args.blocks_per_row;
    const uint32_t thread = thread_index();
    const uint32_t step = (block.index - tile * args.blocks_per_row) * kDequantizeSteps + thread / (4 * kTileRows);
    const uint32_t group = thread % 4;
    const uint32_t own_row = thread / 4 % kTileRows;
    const uint32_t index = tile * kTileRows + own_row;
    if (step * kStepVectors >= args.vectors || index >= args.rows) {
      return;
    }
    const RowOf<Format> row({args.w, index, index, args.vectors, args.groups, args.row_major}, {own_row});
    typename RowOf<Format>::template Codes<4, 4, kVectorColumns> codes;
    codes.read(row, {4 * step}, group);
    typename Format::Decoder decoders[4];
    if (int64_t{1} << args.groups.columns_log2 < kStepColumns) {
      find_decoders<kChunkColumns>(decoders, row, args.groups, step, group);
    } else {
      find_decoders<kStepColumns>(decoders, row, args.groups, step, group);
    }
    UNROLL
    for (int chunk = 0; chunk < 4; ++chunk) {
      const Bytes16 values = dequantized<T, Format>(decoders[chunk], codes.at(chunk, 0));
      if (const uint32_t vector = step * kStepVectors + 4 * chunk + group; vector < args.vectors) {
        store(args.out + index * args.out_stride + 16 * size_t{vector}, values);
      }
    }
  }

 private:
  // A group may be smaller than a chunk, so each of the lane's vectors finds its own.
  template <int Span>
  static DEVICE void find_decoders(typename Format::Decoder (&decoders)[4], const RowOf<Format>& row,
                                   const GroupTables& tables, uint32_t step, uint32_t vector) {
    UNROLL
    for (uint32_t chunk = 0; chunk < 4; ++chunk) {
      typename RowOf<Format>::template Groups<1, Span> groups;
      groups.read(row, tables,
                  Span < kStepColumns ? Chunks{.first = 4 * step + chunk, .vector = vector} : Chunks{4 * step});
      decoders[chunk] = Format::decoder(groups.at(row, tables, 0), tables);
    }
  }
};

}  // namespace vllm_rocm
