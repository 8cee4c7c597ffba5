// e4m3fn weights, with an fp32 scale for each row, for each 128 of a row, or for each block of 128 x 128.
#pragma once

#include "gemm/formats/format.h"
#include "platform/codes.h"

namespace vllm_rocm {

inline constexpr WeightFormat kFp8{.id = 2, .name = "fp8", .weight_bits = 8, .has_groups = true};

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

struct Fp8Entry {
  static constexpr WeightFormat kTraits = kFp8;
  static constexpr FormatLimits kLimits{
      .code_dtype = DType::kE4m3fn, .scale_dtype = DType::kF32, .row_alignment = 8, .block_size = 128};

  template <class T, int LoadWords>
  using Reader = Fp8Format<T, LoadWords>;
  // It takes FMAs under bf16, to which the codes decode slowly, and where dot2 would flush the smallest codes.
  template <class X>
  using DotValue = std::conditional_t<std::is_same_v<X, bf16> || kFlushesSubnormals, f16_for_fma, X>;

  // clang-format off
  static constexpr GemmTile kTiles[] = {
      // format, loop, tokens, rows, depth, words, max_threads, variants
      {kFp8, MainLoop::kDot, 1, 2, 2, 4, 512, kNormed | kExperts},
      {kFp8, MainLoop::kDot, 1, 4, 1, 4, 512, kNormed},
      {kFp8, MainLoop::kDot, 2, 4, 1, 4, 256, kNormed | kExperts},
      {kFp8, MainLoop::kDot, 4, 4, 1, 4, 256, kNormed | kExperts},
      {kFp8, MainLoop::kDot, 4, 4, 1, 2, 256, kExperts},
      {kFp8, MainLoop::kMatrix, 8, 16, 2, 4, 512, kNormed | kExperts},
      {kFp8, MainLoop::kMatrix, 16, 16, 2, 4, 512, kExperts},
      {kFp8, MainLoop::kMatrix, 32, 32, 1, 4, 256},
      {kFp8, MainLoop::kMatrix, 32, 64, 1, 4, 256},
      {kFp8, MainLoop::kMatrix, 16, 16, 1, 8, 512, kNormed | kExperts},
      {kFp8, MainLoop::kMatrix, 32, 32, 1, 8, 256},
      {kFp8, MainLoop::kTiled, 64, 16, 1, 4, 256},
      {kFp8, MainLoop::kTiled, 64, 32, 1, 4, 256, kExperts},
      {kFp8, MainLoop::kTiled, 96, 32, 1, 4, 256},
      {kFp8, MainLoop::kTiled, 128, 32, 1, 4, 256, kExperts},
      {kFp8, MainLoop::kDotTiled, 32, 128, 1, 4, 256, kExperts},
  };
  // clang-format on
};

}  // namespace vllm_rocm
