// An RMS norm that reads each row once.
//
//   a row       | lane 0 | lane 1 | ... | lane 0 | lane 1 | ... |      16 bytes each, up to Vectors times a lane
//   a workgroup   as many rows as its threads make up; the grid strides over the rest
#pragma once

#include "norm/row.h"

namespace vllm_rocm {

template <class T, class W, class Mode, int Vectors>
struct norm_in_registers {
  using Args = NormArgs;
  static constexpr int kMaxThreads = kNormMaxThreads;
  static constexpr bool kUsesMatrix = false;

  static constexpr int kVectorElements = 16 / sizeof(T);
  using Vector = Elements<T, kVectorElements>;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    NormRow<G> row(args, block);
    NO_UNROLL
    do {
      const auto start = [&](int i) INLINE_LAMBDA { return (i * row.lanes() + row.lane()) * kVectorElements; };
      const auto [in, out, other_row] = row.starts();

      // Every load is issued before the reduction, so that a lone row waits for memory once.
      Vector x[Vectors] = {};
      Vector other[Vectors] = {};
      Elements<W, kVectorElements> weight[Vectors] = {};
      UNROLL
      for (int i = 0; i < Vectors; ++i) {
        if (start(i) >= row.width()) {
          continue;
        }
        x[i] = Vector::read(in, start(i));
        if constexpr (!std::is_same_v<Mode, plain>) {
          other[i] = Vector::read(other_row, start(i));
        }
        weight[i] = read_weight<W, kVectorElements>(args, start(i));
      }

      float squares = 0.0f;
      UNROLL
      for (int i = 0; i < Vectors; ++i) {
        if constexpr (std::is_same_v<Mode, add>) {
          x[i] = rounded_sum(x[i], other[i]);
          if (start(i) < row.width()) {
            x[i].write(other_row, start(i));
          }
        }
        squares += sum_of_squares(x[i]);
      }
      const float rstd = row.rstd(squares);

      UNROLL
      for (int i = 0; i < Vectors; ++i) {
        if (start(i) < row.width()) {
          normalised<Mode>(args, x[i], rstd, weight[i], other[i]).write(out, start(i));
        }
      }
      row.store_rstd(rstd);
    } while (row.advance());
  }
};

}  // namespace vllm_rocm
