// int4 weights, with a 16-bit scale and a 4-bit zero point for each group of a row.
//
// Elements 2i and 2i + 1 lie at bit 4i of a word's two halves. OR-ing in an exponent therefore makes each pair two
// 16-bit floats that are exactly a constant plus the nibble.
#pragma once

#include "gemm/formats/format.h"
#include "platform/codes.h"

namespace vllm_rocm {

inline constexpr WeightFormat kInt4{.id = 1, .name = "int4", .weight_bits = 4, .has_groups = true};

template <class T, int LoadWords>
struct Int4Format {
  using Value = T;
  static constexpr WeightFormat kTraits = kInt4;
  static constexpr int kLoadWords = LoadWords;
  static constexpr int kVectorsPerLoad = LoadWords;
  static constexpr int kWeightsPerWord = 8;

  // AMD has no bf16 subtraction. So a bf16 weight decodes to 128 + q, and (128 + zero) * sum(x) comes off the fp32 sum.
  static constexpr bool kNeedsXSum = std::is_same_v<T, bf16>;

  struct Group {
    uint32_t scale;  // 16 bits.
    uint32_t zeros;  // Of eight rows.
  };

  struct Decoder {
    uint32_t zero;
    float scale;

    DEVICE Bytes16 vector(const Words<LoadWords>& words, int index) const {
      const uint32_t word = words.word[index];
      if constexpr (kNeedsXSum) {
        constexpr uint32_t k128 = 0x43004300u;
        return {{mask_and_fill<0x000f000fu, k128>(word), mask_and_fill<0x000f000fu, k128>(word >> 4),
                 mask_and_fill<0x000f000fu, k128>(word >> 8), mask_and_fill<0x000f000fu, k128>(word >> 12)}};
      } else {
        // In 1024, bit 0 is worth 1, and in 64, bit 4 is. Subtracting the constant and the zero point leaves q - zero.
        constexpr uint32_t k1024 = 0x64006400u;
        constexpr uint32_t k64 = 0x54005400u;
        const uint32_t low = k1024 + zero * 0x00010001u;
        const uint32_t high = k64 + zero * 0x00100010u;
        return {{subtract_f16_pairs(mask_and_fill<0x000f000fu, k1024>(word), low),
                 subtract_f16_pairs(mask_and_fill<0x00f000f0u, k64>(word), high),
                 subtract_f16_pairs(mask_and_fill<0x000f000fu, k1024>(word >> 8), low),
                 subtract_f16_pairs(mask_and_fill<0x00f000f0u, k64>(word >> 8), high)}};
      }
    }

    // A K tile's share of the result, from its sum of products and its sum of x.
    DEVICE float scaled(float products, float x_sum) const {
      if constexpr (kNeedsXSum) {
        const float offset = bit_cast<float>(0x43000000u + (zero << 16));  // 128 + zero
        products = fused_multiply_add(-offset, x_sum, products);
      }
      return scale * products;
    }

    // The weights themselves, each rounded once. It starts from fp16, which holds q - zero with no offset.
    template <class To>
    DEVICE Bytes16 dequantized(const Words<LoadWords>& words, int index) const {
      static_assert(std::is_same_v<T, f16>);
      if constexpr (std::is_same_v<To, bf16> && kHasBf16Arithmetic) {
        // A 16-bit scale is the sum of two bf16 values. The smaller has three bits, so its product is exact.
        const float upper = bit_cast<float>(bit_cast<uint32_t>(scale) & 0xffff0000u);
        const uint32_t uppers = cut_pair<bf16>({upper, upper});
        const uint32_t lowers = cut_pair<bf16>({scale - upper, scale - upper});
        Bytes16 values = typename Int4Format<bf16, LoadWords>::Decoder{}.vector(words, index);
        UNROLL
        for (int i = 0; i < 4; ++i) {
          const uint32_t steps = multiply_add_bf16_pairs(values.word[i], kOnes<bf16>, 0xc300c300u + zero * 0x00010001u);
          values.word[i] = multiply_add_bf16_pairs(steps, uppers, multiply_add_bf16_pairs(steps, lowers));
        }
        return values;
      } else {
        return scale_f16_vector<To>(vector(words, index), scale);
      }
    }

    // As one word, to pass between lanes. A 16-bit scale leaves the low bits of its float free for the zero point.
    DEVICE uint32_t to_word() const { return bit_cast<uint32_t>(scale) | zero; }
    static DEVICE Decoder from_word(uint32_t word) { return {word & 15, bit_cast<float>(word & ~15u)}; }
  };

  class Row {
   public:
    Row() = default;
    DEVICE Row(const MatrixView& w, const GroupTables& tables, uint32_t row, bool pin, bool pin_tables)
        : data_(pin_address(w.data + row * w.stride, pin)),
          scales_(pin_address(tables.scales.data + row * tables.scales.stride, pin_tables)),
          zeros_(pin_address(tables.zeros.data + row / 8 * tables.zeros.stride, pin_tables)),
          zero_shift_(row % 8 * 4) {}

    template <bool WholeLines>
    DEVICE Words<LoadWords> words(size_t offset, int immediate) const {
      return load_weights<LoadWords, WholeLines>(data_ + offset + immediate);
    }

    // Without zero points, the host points `zeros` at W and the word is ignored. That spares the loop a branch.
    DEVICE Group group(const GroupTables& tables, uint32_t word) const {
      const size_t index = word >> tables.words_log2;
      return {load<uint16_t>(scales_ + 2 * index), load<uint32_t>(zeros_ + 4 * index)};
    }

    // A `scale_mask` of zero makes the group add nothing.
    DEVICE Decoder decoder(const GroupTables& tables, const Group& group, uint32_t scale_mask = ~0u) const {
      const uint32_t zero = (group.zeros >> zero_shift_ & (tables.has_zeros ? 15 : 0)) | (tables.has_zeros ? 0 : 8);
      return {zero, widen_half(group.scale & scale_mask, tables.scale_dtype)};
    }

   private:
    const char* data_;
    const char* scales_;
    const char* zeros_;
    int zero_shift_;
  };
};

struct Int4Entry {
  static constexpr WeightFormat kTraits = kInt4;
  static constexpr FormatLimits kLimits{.code_dtype = DType::kInt32,
                                        .scale_dtype = DType::kF16,
                                        .other_scale_dtype = DType::kBf16,
                                        .row_alignment = 4,
                                        .has_zero_points = true};

  template <class T, int LoadWords>
  using Reader = Int4Format<T, LoadWords>;
  template <class X>
  using DotValue = X;

  // clang-format off
  static constexpr GemmTile kTiles[] = {
      // format, loop, tokens, rows, depth, words, max_threads, variants
      {kInt4, MainLoop::kDot, 1, 2, 1, 4, 512},
      {kInt4, MainLoop::kDot, 1, 4, 1, 4, 512, kNormed | kExperts},
      {kInt4, MainLoop::kDot, 2, 4, 1, 4, 256, kNormed | kExperts},
      {kInt4, MainLoop::kDot, 4, 4, 1, 4, 256, kNormed | kExperts},
      {kInt4, MainLoop::kDot, 1, 4, 1, 2, 256},
      {kInt4, MainLoop::kDot, 4, 4, 1, 2, 256},
      {kInt4, MainLoop::kDot, 4, 4, 1, 1, 256, kExperts},
      {kInt4, MainLoop::kMatrix, 8, 16, 1, 4, 512, kNormed | kExperts},
      {kInt4, MainLoop::kMatrix, 8, 32, 1, 4, 512, kNormed | kExperts},
      {kInt4, MainLoop::kMatrix, 16, 16, 1, 4, 512},
      {kInt4, MainLoop::kMatrix, 16, 32, 1, 4, 512, kExperts},
      {kInt4, MainLoop::kMatrix, 32, 32, 1, 4, 256},
      {kInt4, MainLoop::kMatrix, 32, 64, 1, 4, 256},
      {kInt4, MainLoop::kMatrix, 8, 32, 1, 2, 512},
      {kInt4, MainLoop::kMatrix, 16, 32, 1, 2, 512, kExperts},
      {kInt4, MainLoop::kMatrix, 32, 32, 1, 2, 256},
      {kInt4, MainLoop::kMatrix, 8, 32, 2, 1, 512},
      {kInt4, MainLoop::kMatrix, 16, 32, 2, 1, 512},
      {kInt4, MainLoop::kMatrix, 32, 32, 2, 1, 256},
      {kInt4, MainLoop::kColumns, 2, 16, 1, 4, 512, kExperts},
      {kInt4, MainLoop::kColumns, 2, 32, 1, 4, 512, kNormed},
      {kInt4, MainLoop::kColumns, 4, 16, 1, 4, 512},
      {kInt4, MainLoop::kColumns, 4, 32, 1, 4, 512, kNormed | kExperts},
      {kInt4, MainLoop::kExchange, 8, 16, 1, 4, 512, kExperts},
      {kInt4, MainLoop::kExchange, 8, 32, 1, 4, 512, kNormed},
      {kInt4, MainLoop::kExchange, 16, 16, 1, 4, 512},
      {kInt4, MainLoop::kExchange, 16, 32, 1, 4, 512, kExperts},
      {kInt4, MainLoop::kExchange, 32, 32, 1, 4, 256},
      {kInt4, MainLoop::kTiled, 64, 16, 1, 4, 256},
      {kInt4, MainLoop::kTiled, 64, 32, 1, 4, 256, kExperts},
      {kInt4, MainLoop::kTiled, 96, 32, 1, 4, 256, kExperts},
      {kInt4, MainLoop::kTiled, 128, 32, 1, 4, 256, kExperts},
      {kInt4, MainLoop::kDotTiled, 32, 128, 1, 4, 256, kExperts},
  };
  // clang-format on
};

}  // namespace vllm_rocm
