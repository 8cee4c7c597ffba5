// Streams one KV head of a paged cache into LDS, a tile of keys at a time, as 16-bit values.
#pragma once

#include "attention/scheduler.h"
#include "platform/lds_copy.h"
#include "platform/packed.h"
#include "platform/wave.h"

namespace vllm_rocm {

// Which rows of a tile each thread copies.
template <int Head, int Keys, int Threads>
struct TileCopiers {
  // Eight lanes cover a cache line, and the fewer rows a thread touches, the fewer addresses it computes.
  static constexpr int kLanes = min_of(max_of(8, Threads / Keys), Head / 8);
  static constexpr int kPasses = max_of(1, Keys* kLanes / Threads);
  static constexpr int kPassRows = Threads / kLanes;

  static DEVICE int row(int pass) { return static_cast<unsigned>(thread_index()) / kLanes + pass * kPassRows; }
};

// The table's entries for the tile at which a split probably starts, read while the sequence's length is on its way.
template <class Copiers>
struct ExpectedBlocks {
  int first_key = -1;
  uint32_t blocks[Copiers::kPasses] = {};

  DEVICE void read(const AttentionArgs& args, int sequence, int key) {
    first_key = key;
    const int last_key = max_of(args.key_capacity - 1, 0);
    const int* table = args.table + sequence * args.table_stride;
    UNROLL
    for (int pass = 0; pass < Copiers::kPasses; ++pass) {
      blocks[pass] = load_ahead(table + args.block_size.divide(min_of(key + Copiers::row(pass), last_key)));
    }
  }

  // Keeps LLVM from sinking the reads to where they are used.
  DEVICE void arrive() {
    UNROLL
    for (int pass = 0; pass < Copiers::kPasses; ++pass) {
      blocks[pass] = materialize(blocks[pass]);
    }
  }
};

// `Layout::at(key, vector)` is where a row's 16-byte vector goes in a tile. Decode streams a 16-bit cache, which would
// otherwise push the lengths and the table out of L2, and start every layer with two trips to memory.
template <class T, class Stored, int Head, int Keys, int Threads, class Layout, bool Decode>
class CacheReader {
  using Copiers = TileCopiers<Head, Keys, Threads>;

 public:
  DEVICE CacheReader(const AttentionArgs& args, const CacheView& cache, const VectorStrides& strides, int sequence,
                     int kv_head, KeyRange keys, int key_stride, const ExpectedBlocks<Copiers>& expected)
      : args_(args),
        strides_(strides),
        table_(pin_address(reinterpret_cast<const char*>(args.table + sequence * args.table_stride), true)),
        first_vector_(pin_address(cache.data + kv_head * cache.head_stride + vector(0) * kVectorBytes, true)),
        next_(keys.begin + row(0)),
        end_(keys.end),
        key_stride_(key_stride) {
    if (Decode && keys.begin == expected.first_key) {
      UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        blocks_[pass] = expected.blocks[pass];
      }
    } else {
      prefetch_blocks();
    }
  }

  // Starts on the next tile. Keys past the range become zeros, since their slots may hold NaN.
  DEVICE void begin(char* tile, bool is_last = false) {
    const char* rows[kPasses];
    valid_ = 0;
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t key = next_ + pass * kPassRows;
      const bool valid = key < end_ && blocks_[pass] < args_.cache_blocks;
      const uint64_t block = valid ? blocks_[pass] : 0;
      const uint64_t slot = key - args_.block_size.divide(key) * args_.block_size.value;
      valid_ |= valid << pass;
      rows[pass] = first_vector_ + (block * strides_.block + slot * strides_.slot) * kVectorBytes;
    }
    next_ += key_stride_;
    if (!is_last) {
      prefetch_blocks();  // Before the copies, or it would queue behind them.
    }
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* from = rows[pass];
      const bool valid = valid_ >> pass & 1;
      UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if (!has_work()) {
          continue;
        }
        if constexpr (kConverts) {
          staged_[pass][i] = load<Words<2>>(from + i * kLanes * kVectorBytes);
        } else {
          staged_[pass][i].begin(tile + Layout::at(row(pass), vector(i)), from + i * kLanes * kVectorBytes, valid);
        }
      }
    }
  }

  DEVICE void finish(char* tile) const {
    if (!has_work()) {
      return;
    }
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool valid = valid_ >> pass & 1;
      UNROLL
      for (int i = 0; i < kVectors; ++i) {
        char* to = tile + Layout::at(row(pass), vector(i));
        if constexpr (kConverts) {
          const bool ocp = args_.cache_dtype == DType::kE4m3fn;
          const Words<2> a = widen_fp8<T>(valid ? staged_[pass][i].word[0] : 0, ocp);
          const Words<2> b = widen_fp8<T>(valid ? staged_[pass][i].word[1] : 0, ocp);
          store(to, Bytes16{{a.word[0], a.word[1], b.word[0], b.word[1]}});
        } else {
          staged_[pass][i].finish(to, valid);
        }
      }
    }
  }

 private:
  static constexpr bool kConverts = sizeof(Stored) == 1;
  static constexpr int kVectorBytes = 8 * sizeof(Stored);

  static constexpr int kLanes = Copiers::kLanes;
  static constexpr int kPasses = Copiers::kPasses;
  static constexpr int kVectors = Head / 8 / kLanes;
  static constexpr int kPassRows = Copiers::kPassRows;

  static DEVICE bool has_work() { return Threads <= Keys * kLanes || thread_index() < Keys * kLanes; }
  static DEVICE int row(int pass) { return Copiers::row(pass); }
  static DEVICE int vector(int i) { return static_cast<unsigned>(thread_index()) % kLanes + i * kLanes; }

  // Reads the block table a tile ahead, so that the copy does not wait for it.
  DEVICE void prefetch_blocks() {
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t key = min_of<uint32_t>(next_ + pass * kPassRows, end_ - 1);
      blocks_[pass] = load<uint32_t>(table_ + size_t{args_.block_size.divide(key)} * 4);
    }
  }

  const AttentionArgs& args_;
  const VectorStrides& strides_;
  const char* table_;
  const char* first_vector_;
  // This thread's first key in the next tile, and the end of the range.
  uint32_t next_;
  uint32_t end_;
  int key_stride_;
  uint32_t blocks_[kPasses];  // Unsigned, so that a negative entry is outside the cache too.
  uint32_t valid_;
  std::conditional_t<kConverts, Words<2>, LdsCopy<Decode>> staged_[kPasses][kVectors];
};

}  // namespace vllm_rocm
