// Reads the chunks of one row of a two-level weight.
#pragma once

#include "gemm/two_level/decoder.h"

namespace vllm_rocm {

// `later` is a constant count of rows after its own, within the same row tile. A read's Decoder is that of its type.
class TwoLevelRow {
 public:
  TwoLevelRow() = default;

  // It has row `row` of the tile that holds the weight's row `any_row`.
  DEVICE TwoLevelRow(const char* w, TypeWord type, uint32_t vectors, uint32_t any_row, uint32_t row)
      : tile_(TwoLevelTile::of(type, vectors)), data_(w + uint64_t{any_row / kTileRows} * tile_.bytes()), row_(row) {}

  DEVICE TypeWord type() const { return tile_.type; }

  // For a branch within a loop. The compiler would keep every type's offsets in registers, from before the loop.
  DEVICE TwoLevelRow for_one_use() const {
    TwoLevelRow copy = *this;
    copy.row_ = materialize(row_);
    return copy;
  }

  // Past the end of the row a lane repeats its last unit, and X is zero.
  DEVICE uint32_t unit_of(uint32_t step, uint32_t chunk) const {
    return min_of(2 * step + chunk / kUnitChunks, tile_.last_unit);
  }

  template <bool WholeLines, class Decoder>
  DEVICE void read_codes(Decoder& chunk, uint32_t unit, uint32_t half, uint32_t later = 0) const {
    constexpr int kFirst = first_plane_words(Decoder::kBits);
    const uint32_t offset = unit * (4 * kUnitSlots * Decoder::kBits);
    read_plane<kFirst, WholeLines>(chunk.codes, offset, half, later);
    if constexpr (Decoder::kBits > kFirst) {
      read_plane<Decoder::kBits - kFirst, WholeLines>(chunk.codes + kFirst, offset + 4 * kUnitSlots * kFirst, half,
                                                      later);
    }
  }

  template <class Decoder>
  DEVICE void read_entry(Decoder& chunk, uint32_t unit, uint32_t half, uint32_t later = 0) const {
    if constexpr (Decoder::kEntry == GroupEntry::kFloatAndZero) {
      const uint32_t group = (unit * kUnitColumns + half * kChunkColumns) >> tile_.type.group_log2();
      unit = group / kUnitChunks;
      half = group % kUnitChunks;
    }
    constexpr uint32_t kBytes = Decoder::kEntryBytes;
    chunk.entry = load_unsigned<kBytes>(slot(tile_.entries_offset + unit * kUnitSlots * kBytes, kBytes, half, later));
  }

  template <class Decoder>
  DEVICE uint32_t read_block(uint32_t unit, uint32_t later = 0) const {
    constexpr uint32_t kBytes = Decoder::kBlockBytes;
    const uint32_t block = unit * kUnitColumns >> tile_.type.block_log2();
    return load_unsigned<kBytes>(data_ + (tile_.blocks_offset + (block * kTileRows + row_) * kBytes) + later * kBytes);
  }

  // Returns its block.
  template <class Decoder>
  DEVICE uint32_t read_chunk(Decoder& decoder, uint32_t chunk) const {
    const uint32_t unit = unit_of(0, chunk);
    read_codes<false>(decoder, unit, chunk % kUnitChunks);
    read_entry(decoder, unit, chunk % kUnitChunks);
    return read_block<Decoder>(unit);
  }

 private:
  template <int Bytes>
  static DEVICE uint32_t load_unsigned(const char* from) {
    return load<std::conditional_t<Bytes == 1, uint8_t, std::conditional_t<Bytes == 2, uint16_t, uint32_t>>>(from);
  }

  DEVICE const char* slot(uint32_t offset, uint32_t bytes, uint32_t half, uint32_t later) const {
    return data_ + (offset + (row_ * kUnitChunks + half) * bytes) + later * kUnitChunks * bytes;
  }

  template <int Count, bool WholeLines>
  DEVICE void read_plane(uint32_t* to, uint32_t offset, uint32_t half, uint32_t later) const {
    const auto words = load_weights<Count, WholeLines>(slot(offset, 4 * Count, half, later));
    UNROLL
    for (int i = 0; i < Count; ++i) {
      to[i] = words.word[i];
    }
  }

  TwoLevelTile tile_;
  const char* data_;
  uint32_t row_;
};

// A chunk in a form that all types share, for the kernels that round weights to 16 bits.
struct ExpandedChunk {
  Words<2> bytes[4];
  Affine parts[2];

  template <class Decoder>
  static DEVICE ExpandedChunk of(const Decoder& decoder, uint32_t block_word) {
    const Affine block = Decoder::block(block_word);
    ExpandedChunk chunk;
    UNROLL
    for (int vector = 0; vector < 4; ++vector) {
      chunk.bytes[vector] = decoder.in_order(vector);
    }
    UNROLL
    for (int part = 0; part < 2; ++part) {
      const Affine group = decoder.group(part);
      const float scale = block.scale * group.scale;
      chunk.parts[part] = {scale, Decoder::kHasOffsets ? block.offset * group.offset : -decoder.zero() * scale};
    }
    return chunk;
  }

  // A vector's weights, each rounded once.
  template <class T>
  static DEVICE Bytes16 rounded(Words<2> bytes, Affine affine) {
    const auto weight = [&](int i) INLINE_LAMBDA {
      return fused_multiply_add(byte_to_float(bytes.word[i / 4], i % 4), affine.scale, affine.offset);
    };
    Bytes16 values;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      values.word[i] = narrow_finite_pair<T>(weight(2 * i), weight(2 * i + 1));
    }
    return values;
  }
};

}  // namespace vllm_rocm
