// Stores one token's K and V in a paged cache, N elements a thread at a time.
#pragma once

#include "attention/launch.h"
#include "platform/elements.h"
#include "platform/packed.h"
#include "platform/wave.h"

namespace vllm_rocm {

template <class T, class Stored, int N>
struct write_cache {
  using Args = WriteCacheArgs;
  static constexpr int kMaxThreads = kWriteCacheThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const int64_t slot = args.slots_are_64_bit ? static_cast<const int64_t*>(args.slots)[block.index]
                                               : static_cast<const int*>(args.slots)[block.index];
    if (slot < 0 || slot >= args.cache_slots) {
      return;
    }
    const int64_t cache_block = slot / args.block_size;
    const int64_t offset = slot - cache_block * args.block_size;
    for (uint32_t i = thread_index() * N; i < args.kv_heads * args.head; i += kWriteCacheThreads * N) {
      const uint32_t head = i / args.head;
      const uint32_t at = i - head * args.head;
      const auto read = [&](const HeadsView& from) INLINE_LAMBDA {
        return Elements<T, N>::read(from.data + block.index * from.token_stride + head * from.head_stride, at);
      };
      const auto write = [&](const Elements<T, N>& values, const CacheView& cache) INLINE_LAMBDA {
        char* row =
            cache.data + cache_block * cache.block_stride + offset * cache.slot_stride + head * cache.head_stride;
        if constexpr (sizeof(Stored) == 1) {
          write_fp8(values, row + at, cache.scale ? *cache.scale : 1.0f, args.cache_dtype == DType::kE4m3fn);
        } else {
          values.write(row, at);
        }
      };
      const Elements<T, N> k = read(args.k);
      if (at < args.value_head) {
        write(read(args.v), args.v_cache);
      }
      write(k, args.k_cache);
    }
  }

  static DEVICE void write_fp8(const Elements<T, N>& values, char* to, float scale, bool ocp) {
    Words<2> codes{};
    UNROLL
    for (int i = 0; i < N; ++i) {
      codes.word[i / 4] |= narrow_fp8(values[i] / scale, ocp) << 8 * (i % 4);
    }
    if constexpr (N == 8) {
      store(to, codes);
    } else {
      store(to, static_cast<uint8_t>(codes.word[0]));
    }
  }
};

}  // namespace vllm_rocm
