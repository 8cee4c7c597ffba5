// Writes quantized weights out as 16-bit floats that are each rounded once: all rows for the BLAS, or an embedding's.
#pragma once

#include "gemm/launch.h"
#include "gemm/tiled/weights.h"
#include "gemm/two_level/row.h"
#include "platform/wave.h"

namespace vllm_rocm {

// The weight's row that a row of the result comes from.
struct SourceRow {
  uint32_t row;
  bool exists;

  static DEVICE SourceRow of(const DequantizeArgs& args, uint32_t index) {
    const uint64_t id = args.ids ? args.ids[index] : index;
    return {id < args.weight_rows ? static_cast<uint32_t>(id) : 0, id < args.weight_rows};
  }

  DEVICE void put(const DequantizeArgs& args, uint32_t index, uint32_t vector, Bytes16 values) const {
    UNROLL
    for (uint32_t& pair : values.word) {
      pair = exists ? pair : 0x7fff7fffu;
    }
    if (vector < args.vectors) {
      store(args.out + index * args.out_stride + 16 * size_t{vector}, values);
    }
  }
};

// A workgroup has some steps of 16 rows. Four neighbouring lanes share a row, and each has a vector of every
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
    const uint32_t index = tile * kTileRows + thread / 4 % kTileRows;
    if (step * kStepVectors >= args.vectors || index >= args.rows) {
      return;
    }
    const SourceRow source = SourceRow::of(args, index);
    const RowOf<Format> row({args.w, source.row, source.row, args.vectors, args.groups, args.row_major},
                            {source.row % kTileRows});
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
      source.put(args, index, step * kStepVectors + 4 * chunk + group, values);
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

// Two neighbouring lanes share a chunk, so that together they write whole sectors. Each has two chunks of a step.
template <class T>
struct DequantizeKernel<TwoLevelFormat, T> {
  using Args = DequantizeArgs;
  static constexpr int kMaxThreads = kDequantizeThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const uint32_t tile = block.index / args.blocks_per_row;
    const uint32_t thread = thread_index();
    const uint32_t step = (block.index - tile * args.blocks_per_row) * kDequantizeSteps + thread / (4 * kTileRows);
    const uint32_t index = tile * kTileRows + thread / 4 % kTileRows;
    if (step * kStepVectors >= args.vectors || index >= args.rows) {
      return;
    }
    const SourceRow source = SourceRow::of(args, index);
    const auto row = TwoLevelRow::of(args.w.data, args.type, args.vectors, source.row, source.row % kTileRows);
    const auto chunk_of = [&](int unit) INLINE_LAMBDA { return 4 * step + kUnitChunks * unit + thread / 2 % 2; };
    ExpandedChunk chunks[2];
    with_decoder(args.type.index(), [&](auto type) INLINE_LAMBDA {
      UNROLL
      for (int unit = 0; unit < 2; ++unit) {
        typename decltype(type)::type decoder;
        const uint32_t block_word = read_chunk(decoder, row, chunk_of(unit));
        chunks[unit] = ExpandedChunk::of(decoder, block_word);
      }
    });
    unrolled<2, 2>([&](int unit, int part) INLINE_LAMBDA {
      const auto [a, b] = chunks[unit].bytes[2 * part].word;
      const auto [c, d] = chunks[unit].bytes[2 * part + 1].word;
      const Words<2> own{{thread % 2 ? c : a, thread % 2 ? d : b}};
      source.put(args, index, 4 * chunk_of(unit) + 2 * part + thread % 2,
                 ExpandedChunk::rounded<T>(own, chunks[unit].parts[part]));
    });
  }
};

}  // namespace vllm_rocm
