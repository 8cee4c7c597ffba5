// Weights in the dtype of X. This is the simplest weight format, and shows what the main loops ask of every one.
#pragma once

#include "gemm/formats/format.h"
#include "platform/memory.h"

namespace vllm_rocm {

inline constexpr WeightFormat kDense{.id = 0, .name = "dense", .weight_bits = 0, .has_groups = false};

template <class T>
struct DenseFormat {
  using Value = T;  // What a load decodes to.
  static constexpr WeightFormat kTraits = kDense;
  static constexpr int kLoadWords = 4;       // 32-bit words in one load of W.
  static constexpr int kVectorsPerLoad = 1;  // The 16-byte vectors of T that a load decodes to.
  static constexpr int kWeightsPerWord = 4 / sizeof(T);

  // What a load needs besides its words, as it comes from memory. The pipeline holds it until the load is consumed.
  struct Group {};

  // Turns the loads of one group into operands. A format with groups has more members; int4.h shows them.
  struct Decoder {
    DEVICE Bytes16 vector(const Bytes16& words, int) const { return words; }

    // That vector with its scale applied, and rounded to To, for the tiled GEMM.
    template <class To>
    DEVICE Bytes16 dequantized(const Bytes16& words, int) const {
      // ROCm's compiler would widen a copy of the whole vector, and then keep its source in scratch.
      const auto& [a, b, c, d] = words.word;
      return {{materialize(a), materialize(b), materialize(c), materialize(d)}};
    }
  };

  // One row of W.
  class Row {
   public:
    Row() = default;
    DEVICE Row(const MatrixView& w, const GroupTables&, uint32_t row, bool pin, bool)
        : data_(pin_address(w.data + row * w.stride, pin)) {}

    // The load at byte `offset + immediate`. `immediate` is a constant, which goes into the instruction.
    template <bool WholeLines>
    DEVICE Bytes16 words(size_t offset, int immediate) const {
      return load_streaming<WholeLines>(data_ + offset + immediate);
    }

    // The group that holds this word of the row.
    DEVICE Group group(const GroupTables&, uint32_t) const { return {}; }
    DEVICE Decoder decoder(const GroupTables&, Group) const { return {}; }

   private:
    const char* data_;
  };
};

struct DenseEntry {
  static constexpr WeightFormat kTraits = kDense;
  static constexpr FormatLimits kLimits{};

  template <class T, int LoadWords>
  using Reader = DenseFormat<T>;
  template <class X>
  using DotValue = X;

  // clang-format off
  static constexpr GemmTile kTiles[] = {
      // format, loop, tokens, rows, depth, words, max_threads, variants
      {kDense, MainLoop::kDot, 1, 1, 4, 4, 512},
      {kDense, MainLoop::kDot, 1, 2, 2, 4, 512, kFp8Inputs | kNormed | kExperts},
      {kDense, MainLoop::kDot, 2, 2, 2, 4, 512, kFp8Inputs | kNormed | kExperts},
      {kDense, MainLoop::kDot, 4, 4, 1, 4, 256, kFp8Inputs | kNormed | kExperts},
      {kDense, MainLoop::kDot, 8, 4, 1, 4, 256},
      {kDense, MainLoop::kMatrix, 8, 16, 2, 4, 512},
      {kDense, MainLoop::kMatrix, 8, 16, 4, 4, 512, kNormed | kExperts},
      {kDense, MainLoop::kMatrix, 16, 16, 2, 4, 512, kExperts},
      {kDense, MainLoop::kMatrix, 16, 16, 4, 4, 512},
      {kDense, MainLoop::kMatrix, 32, 16, 2, 4, 512},
      {kDense, MainLoop::kMatrix, 32, 32, 2, 4, 512},
      {kDense, MainLoop::kTiled, 64, 16, 1, 4, 256},
      {kDense, MainLoop::kTiled, 64, 32, 1, 4, 256, kExperts},
      {kDense, MainLoop::kTiled, 96, 32, 1, 4, 256, kExperts},
      {kDense, MainLoop::kDotTiled, 32, 128, 1, 4, 256, kExperts},
  };
  // clang-format on
};

}  // namespace vllm_rocm
