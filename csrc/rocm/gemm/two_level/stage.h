// A lane's rows of a two-level weight in the tiled GEMM. A load is one chunk of each.
//
// The tiled GEMM's loop is too large to have a copy for each type. So one short branch inside it turns the chunks into
// bytes and scales, from where all types share their code.
#pragma once

#include "gemm/launch.h"
#include "gemm/two_level/row.h"

namespace vllm_rocm {

struct TwoLevelStage {
  static constexpr int kVectors = 4;
  static constexpr int kRun = 4;

  using Row = TwoLevelRow;

  static DEVICE Row row(const GemmArgs& args, const char* w, TypeWord type, uint32_t row) {
    return Row::of(w, type, static_cast<uint32_t>(args.k) / kVectorColumns, row, row % kTileRows);
  }

  struct Load {
    uint32_t codes[8];
    uint32_t entry;
    uint32_t block;
  };

  struct Arrived : ExpandedChunk {
    template <class T>
    DEVICE Bytes16 values(const Row&, const GroupTables&, int index) const {
      return rounded<T>(bytes[index], parts[index / 2]);
    }
  };

  enum Steps { kRead = 1, kExpand = 2, kExpandThenRead = 4 };

  // Reads `chunk` of each row into `loads`, and expands them into `now`, as `Do` says. Each half of the rows has one
  // type.
  template <int Do, int Rows>
  static DEVICE void advance(Arrived (&now)[Rows], Load (&loads)[Rows], const Row (&rows)[Rows], uint32_t chunk) {
    UNROLL
    for (int first = 0; first < Rows; first += Rows / 2) {
      with_decoder(rows[first].tile.type.index(), [&](auto type) INLINE_LAMBDA {
        using Decoder = typename decltype(type)::type;
        UNROLL
        for (int i = first; i < first + Rows / 2; ++i) {
          if constexpr (Do & kRead) {
            loads[i] = read<Decoder>(rows[i], chunk);
          }
          if constexpr (Do & (kExpand | kExpandThenRead)) {
            now[i] = {expanded<Decoder>(loads[i])};
          }
          if constexpr (Do & kExpandThenRead) {
            loads[i] = read<Decoder>(rows[i], chunk);
          }
        }
      });
    }
  }

 private:
  template <class Decoder>
  static DEVICE Load read(const Row& row, uint32_t chunk) {
    Decoder decoder;
    Load load{};
    load.block = read_chunk(decoder, row.for_one_use(), chunk);
    load.entry = decoder.entry;
    UNROLL
    for (int i = 0; i < Decoder::kBits; ++i) {
      load.codes[i] = decoder.codes[i];
    }
    return load;
  }

  template <class Decoder>
  static DEVICE ExpandedChunk expanded(const Load& load) {
    Decoder decoder;
    decoder.entry = load.entry;
    UNROLL
    for (int i = 0; i < Decoder::kBits; ++i) {
      decoder.codes[i] = load.codes[i];
    }
    return ExpandedChunk::of(decoder, load.block);
  }
};

}  // namespace vllm_rocm
