// Row-major weights in the dtype of X.
#pragma once

#include "gemm/formats/tiles.h"

namespace vllm_rocm {

inline constexpr WeightFormat kDense{.id = 0, .name = "dense", .weight_bits = 0, .is_row_major = true};

struct DenseFormat {
  static constexpr WeightFormat kTraits = kDense;
  static constexpr FormatLimits kLimits{};

  // clang-format off
  static constexpr auto kTiles = std::to_array<GemmTile>({
      // format, loop, tokens, rows, depth, span, max_threads, variants
      {kDense, MainLoop::kDot, 1, 1, 4, 0, 512},
      {kDense, MainLoop::kDot, 1, 2, 2, 0, 512, kFp8Inputs | kNormed | kExperts},
      {kDense, MainLoop::kDot, 2, 2, 2, 0, 512, kFp8Inputs | kNormed | kExperts},
      {kDense, MainLoop::kDot, 4, 4, 1, 0, 256, kFp8Inputs | kNormed | kExperts},
      {kDense, MainLoop::kDot, 8, 4, 1, 0, 256},
      {kDense, MainLoop::kMatrix, 8, 16, 2, 0, 512},
      {kDense, MainLoop::kMatrix, 8, 16, 4, 0, 512, kNormed | kExperts},
      {kDense, MainLoop::kMatrix, 16, 16, 2, 0, 512, kExperts},
      {kDense, MainLoop::kMatrix, 16, 16, 4, 0, 512},
      {kDense, MainLoop::kMatrix, 32, 16, 2, 0, 512},
      {kDense, MainLoop::kMatrix, 32, 32, 2, 0, 512},
      {kDense, MainLoop::kTiled, 64, 16, 1, 0, 256},
      {kDense, MainLoop::kTiled, 64, 32, 1, 0, 256, kExperts},
      {kDense, MainLoop::kTiled, 96, 32, 1, 0, 256, kExperts},
      {kDense, MainLoop::kDotTiled, 32, 128, 1, 0, 256, kExperts},
  });
  // clang-format on
};

class DenseRow {
 public:
  DenseRow() = default;
  DEVICE DenseRow(const MatrixView& w, uint32_t row, bool pin) : data_(pin_address(w.data + row * w.stride, pin)) {}

  // The load at byte `offset + immediate`. `immediate` is a constant, which goes into the instruction.
  template <bool WholeLines>
  DEVICE Bytes16 vector(size_t offset, int immediate) const {
    return load_streaming<WholeLines>(data_ + offset + immediate);
  }

 private:
  const char* data_;
};

}  // namespace vllm_rocm
