// Streams one KV head of a paged cache into LDS, a tile of keys at a time, as 16-bit values.
#pragma once

#include "kernels/attention_work.h"
#include "platform/lds_copy.h"
#include "platform/packed.h"
#include "platform/wave.h"

namespace vllm_rocm {

// `Layout::at(key, run)` is where a row's 16-byte run goes in a tile. Decode streams a 16-bit cache, which would
// otherwise push the lengths and the table out of L2, and start every layer with two trips to memory.
template <class T, class Stored, int Head, int Keys, int Threads, class Layout, bool Decode>
class CacheReader {
 public:
  DEVICE CacheReader(const AttentionArgs& args, const Cache& cache, const RunStrides& strides, int sequence,
                     int kv_head, KeyRange keys)
      : args_(args),
        strides_(strides),
        table_(settled(reinterpret_cast<const char*>(args.table + sequence * args.table_stride), true)),
        first_run_(settled(cache.data + kv_head * cache.head_stride + run(0) * kRunBytes, true)),
        next_(keys.begin + row(0)),
        end_(keys.end) {
    look_up();
  }

  // Starts on the next tile. Keys past the range become zeros, since their slots may hold NaN.
  DEVICE void begin(char* tile) {
    const char* rows[kPasses];
    wanted_ = 0;
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t key = next_ + pass * kPassRows;
      const bool wanted = key < end_ && blocks_[pass] < args_.cache_blocks;
      const uint64_t block = wanted ? blocks_[pass] : 0,
                     slot = key - args_.block_size.into(key) * args_.block_size.value;
      wanted_ |= wanted << pass, rows[pass] = first_run_ + (block * strides_.block + slot * strides_.slot) * kRunBytes;
    }
    next_ += Keys;
    look_up();  // Before the copies, or it would queue behind them.
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* from = rows[pass];
      const bool wanted = wanted_ >> pass & 1;
      UNROLL
      for (int i = 0; i < kRuns; ++i) {
        if (!has_work()) continue;
        if constexpr (kConverts) {
          held_[pass][i] = load<Words<2>>(from + i * kLanes * kRunBytes);
        } else {
          held_[pass][i].begin(tile + Layout::at(row(pass), run(i)), from + i * kLanes * kRunBytes, wanted);
        }
      }
    }
  }

  DEVICE void finish(char* tile) const {
    if (!has_work()) return;
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool wanted = wanted_ >> pass & 1;
      UNROLL
      for (int i = 0; i < kRuns; ++i) {
        char* to = tile + Layout::at(row(pass), run(i));
        if constexpr (kConverts) {
          const bool ocp = args_.cache_dtype == DType::kE4m3fn;
          const Words<2> a = widen_fp8<T>(wanted ? held_[pass][i].word[0] : 0, ocp);
          const Words<2> b = widen_fp8<T>(wanted ? held_[pass][i].word[1] : 0, ocp);
          store(to, Bytes16{{a.word[0], a.word[1], b.word[0], b.word[1]}});
        } else {
          held_[pass][i].finish(to, wanted);
        }
      }
    }
  }

 private:
  static constexpr bool kConverts = sizeof(Stored) == 1;
  static constexpr int kRunBytes = 8 * sizeof(Stored);

  // Eight lanes cover a cache line, and the fewer rows a thread touches, the fewer addresses it works out.
  static constexpr int kLanes = smaller(larger(8, Threads / Keys), Head / 8);
  static constexpr int kPasses = larger(1, Keys* kLanes / Threads), kRuns = Head / 8 / kLanes,
                       kPassRows = Threads / kLanes;

  static DEVICE bool has_work() { return Threads <= Keys * kLanes || thread_index() < Keys * kLanes; }
  static DEVICE int row(int pass) { return static_cast<unsigned>(thread_index()) / kLanes + pass * kPassRows; }
  static DEVICE int run(int i) { return static_cast<unsigned>(thread_index()) % kLanes + i * kLanes; }

  // A tile ahead, so that the copy does not wait for the table.
  DEVICE void look_up() {
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t key = smaller<uint32_t>(next_ + pass * kPassRows, end_ - 1);
      blocks_[pass] = load<uint32_t>(table_ + size_t{args_.block_size.into(key)} * 4);
    }
  }

  const AttentionArgs& args_;
  const RunStrides& strides_;
  const char *table_, *first_run_;
  uint32_t next_, end_;       // This thread's first key in the next tile, and the end of the range.
  uint32_t blocks_[kPasses];  // Unsigned, so that a negative entry is outside the cache too.
  uint32_t wanted_;
  std::conditional_t<kConverts, Words<2>, LdsCopy<Decode>> held_[kPasses][kRuns];
};

}  // namespace vllm_rocm
