// e4m3fn weights, with an fp32 scale for each row, for each 128 of a row, or for each block of 128 x 128.
#pragma once

#include "gemm/launch.h"
#include "platform/codes.h"

namespace vllm_rocm {

template <class T, int LoadWords>
struct Fp8Format {
  using Value = T;
  static constexpr WeightFormat kTraits = kFp8;
  static constexpr int kLoadWords = LoadWords;
  static constexpr int kVectorsPerLoad = LoadWords / 2;
  static constexpr int kWeightsPerWord = 4;
  static constexpr bool kNeedsXSum = false;

  struct Group {
    uint32_t scale;
  };

  struct Decoder {
    float scale;

    DEVICE Bytes16 vector(const Words<LoadWords>& words, int index) const {
      const uint32_t first = words.word[2 * index];
      const uint32_t second = words.word[2 * index + 1];
      return {{decode_e4m3<T, false>(first), decode_e4m3<T, true>(first), decode_e4m3<T, false>(second),
               decode_e4m3<T, true>(second)}};
    }

    // The divisor stays out of the scale, which it could overflow.
    DEVICE float scaled(float products, float) const { return scale * (kE4m3Divisor<T> * products); }

    template <class To>
    DEVICE Bytes16 dequantized(const Words<LoadWords>& words, int index) const {
      static_assert(std::is_same_v<T, f16>);
      Bytes16 codes = vector(words, index);
      if constexpr (kE4m3Divisor<T> != 1.0f) {
        UNROLL
        for (int i = 0; i < 4; ++i) {
          codes.word[i] = times_256(codes.word[i]);
        }
      }
      return scale_f16_vector<To>(codes, scale);
    }
  };

  class Row {
   public:
    Row() = default;
    DEVICE Row(const MatrixView& w, const GroupTables& tables, uint32_t row, bool pin, bool pin_tables)
        : data_(pin_address(w.data + row * w.stride, pin)),
          scales_(pin_address(tables.scales.data + (row >> tables.rows_log2) * tables.scales.stride, pin_tables)) {}

    template <bool WholeLines>
    DEVICE Words<LoadWords> words(size_t offset, int immediate) const {
      return load_weights<LoadWords, WholeLines>(data_ + offset + immediate);
    }

    DEVICE Group group(const GroupTables& tables, uint32_t word) const {
      return {load<uint32_t>(scales_ + 4 * size_t{word >> tables.words_log2})};
    }

    DEVICE Decoder decoder(const GroupTables&, const Group& group, uint32_t scale_mask = ~0u) const {
      return {bit_cast<float>(group.scale & scale_mask)};
    }

   private:
    const char* data_;
    const char* scales_;
  };
};

}  // namespace vllm_rocm
