// Reads one row of int4 as vLLM's ops take it, with the members of TileRow. It has no padding, so past its edges a lane
// repeats the last row or load.
#pragma once

#include "gemm/formats/tile_row.h"

namespace vllm_rocm {

class RowMajorRow {
 public:
  RowMajorRow() = default;
  DEVICE RowMajorRow(const RowSource& source, RowIndex row)
      : row_(min_of(source.first_row / kTileRows * kTileRows + row.sum(), source.last_row)),
        vectors_(source.vectors),
        codes_(source.w.data + row_ * source.w.stride),
        scales_(source.row_major.scales.data + row_ * source.row_major.scales.stride),
        zeros_(source.row_major.zeros.data + row_ / 8 * source.row_major.zeros.stride) {}

  // A lane loads whole chunks where it can. A matrix instruction must stay within a group, so under small groups four
  // lanes then exchange their words, and two share each chunk.
  template <int Count, int Groups, int Span>
  class Codes {
    static constexpr int kVectors = 4 / Groups;
    static constexpr bool kExchanges = Span == kChunkColumns && Groups == 4;
    static constexpr bool kLoadsChunks = Span == kStepColumns || kExchanges;
    static constexpr int kLoadWords = Span < kChunkColumns ? 1 : kLoadsChunks ? 4 : kVectors;
    static constexpr int kLoads = Count * kVectors / kLoadWords;

   public:
    static DEVICE uint32_t lane_vector(uint32_t group) { return kExchanges ? group : kLoadWords * group; }
    static constexpr uint32_t later_vector(int j, int v) {
      const int word = j * kVectors + v;
      return kExchanges ? 4 * j : word / kLoadWords * kLoadWords * Groups + word % kLoadWords;
    }

    DEVICE void read(const RowMajorRow& row, Chunks chunks, uint32_t group) {
      const uint32_t first = 4 * chunks.first + kLoadWords * group;
      UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const uint32_t later = kStepVectors * chunks.steps_later + i * kLoadWords * Groups;
        const char* from = chunks.may_overhang ? row.codes_ + 4 * min_of(first + later, row.vectors_ - kLoadWords)
                                               : row.codes_ + 4 * first + 4 * later;
        loads_[i] = load_weights<kLoadWords, false>(from);
      }
    }

    template <class Tile>
    DEVICE void arrive() {
      if constexpr (kExchanges) {
        loads_[0] = Tile::transpose_groups(loads_[0]);
      }
    }

    DEVICE Words<1> at(int j, int v) const {
      const int word = j * kVectors + v;
      return {{loads_[word / kLoadWords].word[word % kLoadWords]}};
    }

   private:
    Words<kLoadWords> loads_[kLoads];
  };

  template <int Count, int Span>
  class Groups {
    static constexpr int kCount = max_of(Count * kChunkColumns / Span, 1);

   public:
    DEVICE void read(const RowMajorRow& row, const GroupTables& tables, Chunks chunks) {
      UNROLL
      for (int i = 0; i < kCount; ++i) {
        const uint32_t vector = chunks.first_vector() + i * Span / kVectorColumns;
        const uint32_t inside = chunks.may_overhang ? min_of(vector, row.vectors_ - 1) : vector;
        const uint32_t group = inside * kVectorColumns >> tables.columns_log2;
        groups_[i] = {load<uint16_t>(row.scales_ + 2 * group), load<uint32_t>(row.zeros_ + 4 * group)};
      }
    }

    DEVICE GroupBits at(const RowMajorRow& row, const GroupTables& tables, int vector) const {
      const GroupBits& group = groups_[vector * kVectorColumns / Span];
      const uint32_t zeros = (group.zero & tables.zero_mask) | (kDefaultZeros & ~tables.zero_mask);
      return {group.scale, zeros >> row.row_ % 8 * 4};
    }

   private:
    GroupBits groups_[kCount];
  };

 private:
  uint32_t row_;
  uint32_t vectors_;
  const char* codes_;
  const char* scales_;
  const char* zeros_;
};

template <class Format>
using RowOf = std::conditional_t<Format::kTraits.is_row_major, RowMajorRow, TileRow<Format>>;

// Some chunks of one row in a lane's registers, and their weights.
template <class Format, int Count, int Groups, int Span>
struct Fetched {
  using Row = RowOf<Format>;
  using Codes = typename Row::template Codes<Count, Groups, Span>;

  Codes codes;
  typename Row::template Groups<Count, Span> groups;

  // For the lane's vector v of chunk j. Several lanes share a row only where a scale covers a chunk or more.
  DEVICE typename Format::Decoder decoder(const Row& row, const GroupTables& tables, int j, int v = 0) const {
    return Format::decoder(groups.at(row, tables, 4 * j + v), tables);
  }
};

}  // namespace vllm_rocm
