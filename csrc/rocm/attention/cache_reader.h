// Streams one KV head of a paged cache into LDS, a tile of keys at a time, as 16-bit values.
#pragma once

#include "attention/int8_rows.h"
#include "attention/scheduler.h"
#include "attention/tile_layouts.h"
#include "platform/lds_copy.h"
#include "platform/packed.h"

namespace vllm_rocm {

// Which rows and vectors of a tile each thread copies.
template <int Width, int Keys, int Threads, TileOrder Order>
struct TileCopiers {
  // Eight lanes cover a cache line, and the fewer rows a thread touches, the fewer addresses it computes.
  static constexpr int kLanes = Order == TileOrder::kLines ? 8 : min_of(max_of(8, Threads / Keys), Width / 8);
  static constexpr int kPasses = max_of(1, Keys* kLanes / Threads);
  static constexpr int kPassRows = Threads / kLanes;
  static constexpr int kVectors = (Width / 8 + kLanes - 1) / kLanes;

  static DEVICE bool has_work() { return Threads <= Keys * kLanes || thread_index() < Keys * kLanes; }
  static DEVICE bool has_vector(int i) { return (i + 1) * kLanes <= Width / 8 || vector(i) < Width / 8; }

  static DEVICE uint32_t row(int pass) {
    const uint32_t t = thread_index();
    return (Order == TileOrder::kTransposed ? t / (8 * kLanes) * 8 + t % 8 : t / kLanes) + pass * kPassRows;
  }

  // A load into LDS lands in the order of the lanes, so they swizzle what they read.
  static DEVICE uint32_t vector(int i) {
    const uint32_t t = thread_index();
    const uint32_t first = (Order == TileOrder::kTransposed ? t / 8 : t) % kLanes;
    return (Order == TileOrder::kLines ? first ^ (row(0) & 6) : first) + i * kLanes;
  }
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
      blocks[pass] = load_ahead(table + args.block_size.divide(min_of<int>(key + Copiers::row(pass), last_key)));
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

// The registers that hold a tile on its way, on the paths that need them.
template <class Staged, int Passes, int Vectors>
struct StagedTile {
  Staged vectors[Passes][Vectors];
  uint32_t scales[Passes];  // Of an int8 cache, as bf16. Packing two in a register would wait for their loads.
};

// Decode streams a 16-bit cache, which would otherwise push the lengths and the table out of L2, and start every layer
// with two trips to memory.
//
// Where the head is narrower than `Width`, the rest of a row is zeros or repeats the head's last vector. Q is then
// zero there, and those columns of the output are not stored.
template <class G, class T, class Stored, int Width, int Keys, int Threads, TileLayout Layout, bool Decode>
class CacheReader {
 public:
  using Copiers = TileCopiers<Width, Keys, Threads, Layout.order>;
  static constexpr bool kPadsWithZeros = sizeof(Stored) == 2 && G::kSimd.lds_path == LdsPath::kAsync;
  static constexpr int kCopies = Copiers::kPasses * Copiers::kVectors;

  using Staged = Words<2 * sizeof(Stored)>;
  using Staging = StagedTile<Staged, Copiers::kPasses, Copiers::kVectors>;

  template <class Work, class Expected>
  DEVICE CacheReader(const AttentionArgs& args, const CacheView& cache, const CacheRows& rows, const Work& work,
                     const Expected& expected, Staging& staging)
      : args_(args),
        staged_(staging),
        rows_(rows),
        table_(pin_address(reinterpret_cast<const char*>(args.table + work.sequence * args.table_stride), true)),
        first_(pin_address(cache.data + work.kv_head * cache.head_stride + first_vector() * kVectorBytes, true)),
        next_(work.keys.begin + Copiers::row(0)),
        end_(work.keys.end),
        key_stride_(work.key_stride(args)) {
    if constexpr (Decode) {
      static_assert(sizeof expected.blocks == sizeof blocks_);
      if (work.keys.begin == expected.first_key) {
        UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          blocks_[pass] = expected.blocks[pass];
        }
        return;
      }
    }
    prefetch_blocks();
  }

  // Starts on the next tile. Keys past the range become zeros, since their slots may hold NaN.
  DEVICE void begin(char* tile, bool is_last = false) {
    const char* rows[kPasses];
    bool valid[kPasses];
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t key = next_ + pass * Copiers::kPassRows;
      const uint64_t slot = kIsInt8 ? 0 : key - args_.block_size.divide(key) * args_.block_size.value;
      valid[pass] = key < end_ && blocks_[pass] < args_.cache_blocks;
      const uint64_t block = valid[pass] || kPath != LdsPath::kAsync ? blocks_[pass] : 0;
      const uint64_t offset = (block * rows_.block_stride + slot * rows_.slot_stride) * kVectorBytes;
      if constexpr (kPath == LdsPath::kAsync) {
        rows[pass] = first_ + offset;
      } else {
        rows[pass] = valid[pass] ? first_ + offset : row_of_zeros<2 * kMaxHead>();
      }
    }
    next_ += key_stride_;
    if (!is_last) {
      prefetch_blocks();  // Before the copies, or it would queue behind them.
    }
    for_each_copy([&](int pass, int i) INLINE_LAMBDA {
      if (kIsInt8 && i == 0) {
        staged_.scales[pass] = load<uint16_t>(rows[pass] + scale_offset());
      }
      if constexpr (kPath == LdsPath::kAsync) {
        // Kept from tile to tile, these comparisons would spill.
        const bool is_in_head = materialize(Copiers::vector(0)) + i * Copiers::kLanes <= rows_.last_vector;
        copy_async<Decode>(place(tile, pass, i), rows[pass] + 16 * i * Copiers::kLanes, valid[pass] && is_in_head);
      } else {
        start_load(tile, pass, i, rows[pass] + clamped_offset(i));
      }
    });
  }

  // This thread's part of the tile is then in LDS, except that asynchronous copies have a wait of their own. `Later`
  // loads into LDS that began after this tile's may stay in flight.
  template <int Later = 0>
  DEVICE void finish(char* tile) const {
    if constexpr (kPath == LdsPath::kByWave) {
      wait_for_lds_loads<Later>();
    } else if constexpr (kPath == LdsPath::kRegisters) {
      for_each_copy([&](int pass, int i) INLINE_LAMBDA { store(place(tile, pass, i), widened(pass, i)); });
    }
  }

 private:
  static constexpr bool kConverts = sizeof(Stored) == 1;
  static constexpr bool kIsInt8 = std::is_same_v<Stored, int8>;
  static constexpr LdsPath kPath = kConverts ? LdsPath::kRegisters : G::kSimd.lds_path;
  static constexpr int kVectorBytes = 8 * sizeof(Stored);
  static constexpr int kPasses = Copiers::kPasses;

  template <class F>
  static DEVICE void for_each_copy(F f) {
    if (Copiers::has_work()) {
      unrolled<kPasses, Copiers::kVectors>([&](int pass, int i) INLINE_LAMBDA {
        if (Copiers::has_vector(i)) {
          f(pass, i);
        }
      });
    }
  }

  static DEVICE char* place(char* tile, int pass, int i) {
    return tile + tile_offset<Layout>(Copiers::row(pass), Copiers::vector(i));
  }

  static DEVICE uint32_t first_vector() { return kPath == LdsPath::kAsync ? Copiers::vector(0) : 0; }

  // With few registers, this is worked out for each tile, and not kept.
  DEVICE uint32_t clamped_offset(int i) const {
    const uint32_t first = Copiers::vector(0) * kVectorBytes;
    const uint32_t offset =
        (G::kSimd.registers <= 256 ? materialize(first) : first) + i * Copiers::kLanes * kVectorBytes;
    return min_of(offset, rows_.last_vector * kVectorBytes);
  }

  DEVICE void start_load(char* tile, int pass, int i, const char* from) {
    if constexpr (kPath == LdsPath::kByWave) {
      const uint32_t first_row = 8 * wave_index<G>() + pass * Copiers::kPassRows;
      load_into_lds<G, Decode>(tile + tile_offset<Layout>(first_row, 8 * i), from);
    } else if constexpr (Layout.order == TileOrder::kTransposed) {
      staged_.vectors[pass][i] = load_transposing<G>(from);
    } else if constexpr (Decode && !kConverts) {
      staged_.vectors[pass][i] = load_streaming<true>(from);
    } else {
      staged_.vectors[pass][i] = load<Staged>(from);
    }
  }

  DEVICE uint32_t scale_offset() const {
    return 8 * (rows_.last_vector + 1) + 2 * int8_scale_index(materialize(Copiers::vector(0)));
  }

  DEVICE Bytes16 widened(int pass, int i) const {
    const Staged& staged = staged_.vectors[pass][i];
    if constexpr (kConverts) {
      const auto four = [&](uint32_t word) INLINE_LAMBDA {
        if constexpr (kIsInt8) {
          return widen_int8<T>(word, bit_cast<float>(staged_.scales[pass] << 16));
        } else {
          return widen_fp8<T>(word, args_.cache_dtype == DType::kE4m3fn);
        }
      };
      const Words<2> a = four(staged.word[0]);
      const Words<2> b = four(staged.word[1]);
      return {{a.word[0], a.word[1], b.word[0], b.word[1]}};
    } else {
      return staged;
    }
  }

  // Reads the block table a tile ahead, so that the copy does not wait for it.
  DEVICE void prefetch_blocks() {
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t key = min_of<uint32_t>(next_ + pass * Copiers::kPassRows, end_ - 1);
      blocks_[pass] = load<uint32_t>(table_ + size_t{kIsInt8 ? key : args_.block_size.divide(key)} * 4);
    }
  }

  const AttentionArgs& args_;
  Staging& staged_;
  const CacheRows& rows_;
  const char* table_;
  const char* first_;
  // This thread's first key in the next tile, and the end of the range.
  uint32_t next_;
  uint32_t end_;
  int key_stride_;
  uint32_t blocks_[kPasses];  // Unsigned, so that a negative entry is outside the cache too.
};

}  // namespace vllm_rocm
