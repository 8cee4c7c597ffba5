// MXFP4 weights: e2m1 codes, with a power of two for each 32 of a row. A byte e of the scales stands for 2^(e - 127).
#pragma once

#include "gemm/formats/format.h"
#include "platform/codes.h"

namespace vllm_rocm {

inline constexpr WeightFormat kMxfp4{.id = 3, .name = "mxfp4", .weight_bits = 4, .has_groups = true, .group_size = 32};

template <class T, int LoadWords>
struct Mxfp4Format {
  using Value = T;
  static constexpr WeightFormat kTraits = kMxfp4;
  static constexpr int kLoadWords = LoadWords;
  static constexpr int kVectorsPerLoad = LoadWords;
  static constexpr int kWeightsPerWord = 8;
  static constexpr bool kNeedsXSum = false;

  struct Group {
    uint32_t exponent;
  };

  struct Decoder {
    float scale;

    DEVICE Bytes16 vector(const Words<LoadWords>& words, int index) const { return decode_e2m1<T>(words.word[index]); }
    DEVICE float scaled(float products, float) const { return scale * products; }

    template <class To>
    DEVICE Bytes16 dequantized(const Words<LoadWords>& words, int index) const {
      static_assert(std::is_same_v<T, f16>);
      return scale_f16_vector<To>(vector(words, index), scale);
    }

    DEVICE uint32_t to_word() const { return bit_cast<uint32_t>(scale); }
    static DEVICE Decoder from_word(uint32_t word) { return {bit_cast<float>(word)}; }
  };

  class Row {
   public:
    Row() = default;
    DEVICE Row(const MatrixView& w, const GroupTables& tables, uint32_t row, bool pin, bool pin_tables)
        : data_(pin_address(w.data + row * w.stride, pin)),
          scales_(pin_address(tables.scales.data + row * tables.scales.stride, pin_tables)) {}

    template <bool WholeLines>
    DEVICE Words<LoadWords> words(size_t offset, int immediate) const {
      return load_weights<LoadWords, WholeLines>(data_ + offset + immediate);
    }

    DEVICE Group group(const GroupTables&, uint32_t word) const {
      return {load<uint8_t>(scales_ + word / (kTraits.group_size / kWeightsPerWord))};
    }

    // 2^-127 is the one scale that is subnormal in fp32.
    DEVICE Decoder decoder(const GroupTables&, const Group& group, uint32_t scale_mask = ~0u) const {
      return {bit_cast<float>(max_of(group.exponent << 23, 1u << 22) & scale_mask)};
    }

   private:
    const char* data_;
    const char* scales_;
  };
};

struct Mxfp4Entry {
  static constexpr WeightFormat kTraits = kMxfp4;
  static constexpr FormatLimits kLimits{.code_dtype = DType::kUint8, .scale_dtype = DType::kUint8, .row_alignment = 16};

  template <class T, int LoadWords>
  using Reader = Mxfp4Format<T, LoadWords>;
  // The codes decode to fp16 in fewer instructions than to bf16, and an FMA takes either.
  template <class X>
  using DotValue = f16;

  // clang-format off
  static constexpr GemmTile kTiles[] = {
      // format, loop, tokens, rows, depth, words, max_threads, variants
      {kMxfp4, MainLoop::kDot, 1, 2, 1, 4, 512},
      {kMxfp4, MainLoop::kDot, 1, 4, 1, 4, 512, kNormed | kExperts},
      {kMxfp4, MainLoop::kDot, 2, 4, 1, 4, 256, kNormed | kExperts},
      {kMxfp4, MainLoop::kDot, 4, 4, 1, 4, 256, kNormed | kExperts},
      {kMxfp4, MainLoop::kMatrix, 16, 32, 1, 4, 256, kNormed | kExperts},
      {kMxfp4, MainLoop::kMatrix, 32, 32, 1, 4, 256},
      {kMxfp4, MainLoop::kMatrix, 16, 32, 1, 2, 512, kExperts},
      {kMxfp4, MainLoop::kMatrix, 32, 32, 1, 2, 256},
      {kMxfp4, MainLoop::kColumns, 2, 16, 1, 4, 512},
      {kMxfp4, MainLoop::kColumns, 2, 32, 1, 4, 512, kNormed | kExperts},
      {kMxfp4, MainLoop::kColumns, 2, 32, 2, 4, 512},
      {kMxfp4, MainLoop::kColumns, 4, 32, 1, 4, 512, kNormed | kExperts},
      {kMxfp4, MainLoop::kExchange, 8, 16, 1, 4, 512},
      {kMxfp4, MainLoop::kExchange, 8, 32, 1, 4, 512, kNormed | kExperts},
      {kMxfp4, MainLoop::kExchange, 16, 32, 1, 4, 512, kExperts},
      {kMxfp4, MainLoop::kExchange, 32, 32, 1, 4, 512},
      {kMxfp4, MainLoop::kTiled, 64, 16, 1, 4, 256},
      {kMxfp4, MainLoop::kTiled, 64, 32, 1, 4, 256, kExperts},
      {kMxfp4, MainLoop::kTiled, 96, 32, 1, 4, 256},
      {kMxfp4, MainLoop::kTiled, 128, 32, 1, 4, 256, kExperts},
      {kMxfp4, MainLoop::kDotTiled, 32, 128, 1, 4, 256, kExperts},
  };
  // clang-format on
};

}  // namespace vllm_rocm
