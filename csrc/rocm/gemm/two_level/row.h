// Reads the chunks of one row of a two-level weight.
#pragma once

#include "gemm/two_level/decoder.h"

namespace vllm_rocm {

// One row of a weight, of any type.
struct TwoLevelRow {
  TwoLevelTile tile;
  const char* data;
  uint32_t row;

  // It has row `row` of the tile that holds the weight's row `any_row`.
  static DEVICE TwoLevelRow of(const char* w, TypeWord type, uint32_t vectors, uint32_t any_row, uint32_t row) {
    const TwoLevelTile tile = TwoLevelTile::of(type, vectors);
    return {tile, w + uint64_t{any_row / kTileRows} * tile.bytes(), row};
  }

  // For a branch within a loop. The compiler would keep every type's offsets in registers, from before the loop.
  DEVICE TwoLevelRow for_one_use() const { return {tile, data, materialize(row)}; }

  // Past the end of the row a lane repeats its last step, and X is zero.
  DEVICE uint32_t clamped(uint32_t step) const { return min_of(step, tile.last_step); }
};

// Where a read lies from a lane's own chunk and row, within the step and the row tile. Both are constants.
struct Later {
  uint32_t chunks = 0;
  uint32_t rows = 0;
};

// Reads one chunk of any step of a row. Each address is the lane's own, plus an offset that the step alone decides.
template <class Decoder>
class ChunkReader {
  static constexpr uint32_t kFirstWords = first_plane_words(Decoder::kBits);
  static constexpr uint32_t kSecondWords = Decoder::kBits - kFirstWords;
  static constexpr uint32_t kUnitBytes = 4 * kUnitSlots * Decoder::kBits;
  static constexpr uint32_t kEntryBytes = Decoder::kEntryBytes;
  static constexpr uint32_t kBlockBytes = Decoder::kBlockBytes;
  static constexpr bool kHasWideGroups = Decoder::kEntry == GroupEntry::kFloatAndZero;

 public:
  ChunkReader() = default;

  DEVICE ChunkReader(const TwoLevelRow& row, uint32_t chunk, bool is_for_a_loop) : type_(row.tile.type), chunk_(chunk) {
    const auto at = [&](uint32_t offset) INLINE_LAMBDA { return pin_address(row.data + offset, is_for_a_loop); };
    first_plane_ = at(code_offset(kFirstWords, chunk, row.row));
    second_plane_ = at(4 * kUnitSlots * kFirstWords + code_offset(kSecondWords, chunk, row.row));
    entries_ = at(row.tile.entries_offset + entry_offset(kHasWideGroups ? 0 : chunk, row.row));
    blocks_ = at(row.tile.blocks_offset + row.row * kBlockBytes);
  }

  template <bool WholeLines>
  DEVICE void read_codes(Decoder& chunk, uint32_t step, Later later = {}) const {
    const uint64_t offset = uint64_t{step} * (kStepUnits * kUnitBytes);
    read_plane<kFirstWords, WholeLines>(chunk.codes, first_plane_ + offset, later);
    if constexpr (kSecondWords) {
      read_plane<kSecondWords, WholeLines>(chunk.codes + kFirstWords, second_plane_ + offset, later);
    }
  }

  DEVICE void read_entry(Decoder& chunk, uint32_t step, Later later = {}) const {
    const char* from = entries_ + uint64_t{step} * entry_offset(4, 0) + entry_offset(later.chunks, later.rows);
    if constexpr (kHasWideGroups) {
      const uint32_t group = (4 * step + chunk_ + later.chunks) * kChunkColumns >> type_.group_log2();
      from = entries_ + entry_offset(group, 0) + entry_offset(0, later.rows);
    }
    chunk.entry = load_unsigned<kEntryBytes>(from);
  }

  DEVICE uint32_t read_block(uint32_t step, Later later = {}) const {
    const uint64_t block = step * kStepColumns >> type_.block_log2();
    return load_unsigned<kBlockBytes>(blocks_ + block * (kTileRows * kBlockBytes) + later.rows * kBlockBytes);
  }

 private:
  static constexpr uint32_t code_offset(uint32_t words, uint32_t chunk, uint32_t row) {
    return chunk / kUnitChunks * kUnitBytes + (row * kUnitChunks + chunk % kUnitChunks) * 4 * words;
  }

  static constexpr uint32_t entry_offset(uint32_t group, uint32_t row) {
    return (group / kUnitChunks * kUnitSlots + row * kUnitChunks + group % kUnitChunks) * kEntryBytes;
  }

  template <int Bytes>
  static DEVICE uint32_t load_unsigned(const char* from) {
    return load<std::conditional_t<Bytes == 1, uint8_t, std::conditional_t<Bytes == 2, uint16_t, uint32_t>>>(from);
  }

  template <int Count, bool WholeLines>
  static DEVICE void read_plane(uint32_t* to, const char* from, Later later) {
    const auto words = load_weights<Count, WholeLines>(from + code_offset(Count, later.chunks, later.rows));
    UNROLL
    for (int i = 0; i < Count; ++i) {
      to[i] = words.word[i];
    }
  }

  TypeWord type_;
  uint32_t chunk_;
  const char* first_plane_;
  const char* second_plane_;
  const char* entries_;
  const char* blocks_;
};

// Reads any one chunk of a row, and returns its block.
template <class Decoder>
DEVICE uint32_t read_chunk(Decoder& decoder, const TwoLevelRow& row, uint32_t chunk) {
  const ChunkReader<Decoder> reader(row, chunk % 4, false);
  const uint32_t step = row.clamped(chunk / 4);
  reader.template read_codes<false>(decoder, step);
  reader.read_entry(decoder, step);
  return reader.read_block(step);
}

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
