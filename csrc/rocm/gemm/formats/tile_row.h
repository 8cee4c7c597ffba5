// Reads one row of a weight that is stored tile by tile, as layout.h describes. row_major.h has the same members.
#pragma once

#include "gemm/formats/layout.h"
#include "platform/memory.h"

namespace vllm_rocm {

// A row of a tile, as a sum. The constant goes into a load's instruction.
struct RowIndex {
  uint32_t variable;
  uint32_t constant = 0;

  DEVICE uint32_t sum() const { return variable + constant; }
};

// What a tile is read from. Only a row-major weight has edges to keep within, and tables of its own.
struct RowSource {
  MatrixView w;
  uint32_t first_row;  // Any row of the tile.
  uint32_t last_row;
  uint32_t vectors;
  const GroupTables& tables;
  const RowMajorTables& row_major;
};

// A run of chunks, which lies within one step. Unless it `may_overhang`, all of it is within k.
struct Chunks {
  uint32_t first;
  uint32_t steps_later = 0;  // A constant.
  bool may_overhang = true;
  uint32_t vector = 0;  // In the first chunk, where its first group is looked for.

  DEVICE uint32_t first_vector() const { return 4 * first + kStepVectors * steps_later + vector; }
};

// A group's scale and zero point, each in the low bits of its word.
struct GroupBits {
  uint32_t scale;
  uint32_t zero;
};

inline constexpr uint32_t kDefaultZeros = 0x88888888u;

template <class Format>
class TileRow {
  using Scale = typename Format::Scale;
  static constexpr int kVectorWords = Format::kTraits.weight_bits / 4;
  static constexpr int kStepBytes = 4 * kVectorWords * kStepVectors * kTileRows;

 public:
  TileRow() = default;
  DEVICE TileRow(const RowSource& source, RowIndex row)
      : tile_(source.w.data + uint64_t{source.first_row / kTileRows} * static_cast<uint32_t>(source.w.stride)),
        row_(row) {}

  DEVICE TileRow pinned() const {
    TileRow row = *this;
    row.tile_ = pin_address(tile_, true);
    return row;
  }

  // One lane's codes of `Count` chunks, where `Groups` lanes share the row.
  template <int Count, int Groups, int Span>
  class Codes {
    static constexpr int kVectors = 4 / Groups;  // Of each chunk.
    static constexpr int kLoadWords = min_of(Count * kVectorWords, 4);
    static constexpr int kLoadChunks = kLoadWords / kVectorWords;

   public:
    // Which vector of the run it holds as the lane's vector v of chunk j. It is a lane's part and a constant.
    static DEVICE uint32_t lane_vector(uint32_t group) { return group; }
    static constexpr uint32_t later_vector(int j, int v) { return 4 * j + v * Groups; }

    DEVICE void read(const TileRow& row, Chunks chunks, uint32_t group) {
      const uint32_t chunk = Count == 4 ? 0 : chunks.first % 4;
      const uint32_t variable = chunks.first / 4 * kStepBytes + offset_of(chunk, group, row.row_.variable);
      unrolled<Count / kLoadChunks, kVectors>([&](int load, int v) INLINE_LAMBDA {
        const uint32_t later = offset_of(load * kLoadChunks, v * Groups, row.row_.constant);
        const char* from = row.tile_ + variable + (chunks.steps_later * kStepBytes + later);
        loads_[load][v] = load_weights<kLoadWords, (16 * Groups >= kRunBytes)>(from);
      });
    }

    template <class Tile>
    DEVICE void arrive() {}

    DEVICE Words<kVectorWords> at(int j, int v) const {
      Words<kVectorWords> words;
      UNROLL
      for (int i = 0; i < kVectorWords; ++i) {
        words.word[i] = loads_[j / kLoadChunks][v].word[j % kLoadChunks * kVectorWords + i];
      }
      return words;
    }

   private:
    Words<kLoadWords> loads_[Count / kLoadChunks][kVectors];
  };

  // The groups of `Count` chunks, as they come from memory. Each scale covers `Span` columns or more.
  template <int Count, int Span>
  class Groups {
    static constexpr bool kIsOneLoad = Count == 4 && Span == kChunkColumns;
    static constexpr int kCount = max_of(Count * kChunkColumns / Span, 1);
    using Pair = std::conditional_t<sizeof(Scale) == 1, uint16_t, uint32_t>;

   public:
    DEVICE void read(const TileRow& row, const GroupTables& tables, Chunks chunks) {
      UNROLL
      for (int i = 0; i < (kIsOneLoad ? 1 : kCount); ++i) {
        const uint32_t group = (chunks.first_vector() * kVectorColumns + i * Span) >> columns_log2(tables);
        const uint32_t within = Span < kStepColumns ? group % 4 : 0;
        const uint32_t pair = 8 * (group - within) + row.row_.variable % 8 * (Span < kStepColumns ? 4 : 1);
        const uint32_t index = kIsOneLoad ? pair : pair + within;
        if constexpr (kIsOneLoad) {
          scales_ = load<decltype(scales_)>(row.tile_ + (tables.scales_offset + uint32_t{sizeof(Pair)} * index));
          is_second_half_ = within;
        } else if constexpr (sizeof(Scale) == 4) {
          const uint32_t slot = tables.row_mask ? 2 * index + row.row_.sum() / 8 : group;
          scales_.word[i] = load<uint32_t>(row.tile_ + (tables.scales_offset + 4 * slot));
        } else {
          scales_.word[i] = load<Pair>(row.tile_ + (tables.scales_offset + uint32_t{sizeof(Pair)} * index));
        }
        if constexpr (Format::kLimits.has_zero_points) {
          using Zeros = std::conditional_t<kIsOneLoad, uint32_t, uint8_t>;
          zeros_[i] = load<Zeros>(row.tile_ + (tables.zeros_offset + index));
        }
      }
    }

    // That of the vector, which counts from the start of the chunks.
    DEVICE GroupBits at(const TileRow& row, const GroupTables& tables, int vector) const {
      const int i = vector * kVectorColumns / Span;
      const uint32_t half = row.row_.sum() / 8;
      GroupBits bits = kIsOneLoad ? of_chunk(tables, i) : GroupBits{scales_.word[i], with_default(tables, zeros_[i])};
      bits.scale >>= sizeof(Scale) < 4 ? 8 * sizeof(Scale) * half : 0;
      bits.zero >>= 4 * half;
      return bits;
    }

   private:
    static DEVICE int columns_log2(const GroupTables& tables) {
      return Format::kTraits.group_size ? floor_log2(Format::kTraits.group_size) : tables.columns_log2;
    }
    static DEVICE uint32_t with_default(const GroupTables& tables, uint32_t zeros) {
      return (zeros & tables.zero_mask) | (kDefaultZeros & ~tables.zero_mask);
    }

    // Groups of 64 have two steps in one load.
    DEVICE GroupBits of_chunk(const GroupTables& tables, int chunk) const {
      const auto scales = [&](int i)
                              INLINE_LAMBDA { return scales_.word[i * sizeof(Pair) / 4] >> i * sizeof(Pair) % 4 * 8; };
      // All are read first, since a choice between two reads becomes an index into scratch.
      const uint32_t own = scales(chunk);
      const uint32_t in_first_half = scales(chunk / 2);
      const uint32_t in_second_half = scales(2 + chunk / 2);
      const uint32_t halving = columns_log2(tables) - floor_log2(kChunkColumns);
      const uint32_t of_two = is_second_half_ ? in_second_half : in_first_half;
      const uint32_t scale = chunk == 0 || halving ? of_two : own;
      return {scale, with_default(tables, zeros_[0]) >> 8 * (is_second_half_ + (chunk >> halving))};
    }

    struct Unaligned {
      uint32_t word[kCount];
    };
    std::conditional_t<kIsOneLoad, Words<sizeof(Pair)>, Unaligned> scales_;
    uint32_t zeros_[kIsOneLoad ? 1 : kCount] = {};
    uint32_t is_second_half_;  // 0 or 2.
  };

 private:
  // In a step, of one vector of a chunk.
  static DEVICE uint32_t offset_of(uint32_t chunk, uint32_t vector, uint32_t row) {
    const uint32_t word = chunk * kVectorWords;
    const uint32_t byte = word / 4 * 64 + 16 * vector + 4 * (word % 4);
    return (byte / kRunBytes * kTileRows + row) * kRunBytes + byte % kRunBytes;
  }

  const char* tile_;
  RowIndex row_;
};

}  // namespace vllm_rocm
