// The matrix tile: acc[i][j] += sum over 32 k of x[i][k] * y[j][k], for 16 i and 16 j.
//
// The order of k is free when both operands agree, so a lane holds 16-byte vectors exactly as they lie in memory.
// A lane holds the same rows i of x and of acc, so whatever is kept per row needs no exchange between lanes.
#pragma once

#include "platform/memory.h"
#include "platform/numerics.h"
#include "platform/wave.h"

#if VLLM_ROCM_SIM
#include "sim/matrix.h"
#endif

namespace vllm_rocm {

template <class G>
struct MatrixTile {
  static constexpr bool kQuads = G::kMatrix == Matrix::kMmaSync;  // Four neighbouring lanes share a row.

  static constexpr int kSize = 16;
  static constexpr int kDepth = 32;
  static constexpr int kGroups = G::kSimd.k_groups;
  static constexpr int kRows = G::kSimd.rows_per_lane;            // Rows in one lane.
  static constexpr int kVectors = kDepth / 8 / kGroups;           // Vectors of each of those rows in one lane.
  static constexpr int kCols = kSize * kSize / G::kWave / kRows;  // Columns of acc in one lane.

  struct Operand {
    Bytes16 vector[kRows][kVectors];
  };
  struct Acc {
    float at[kRows][kCols];
  };

  // A mask, because LLVM turns the remainder of a 32-lane index into a select, whose operand then holds a register.
  static DEVICE int row(int r) { return kQuads ? lane_index<G>() / 4 + 8 * r : lane_index<G>() & 15; }

  // The first lane that holds row i.
  static DEVICE int lane_of_row(int i) { return kQuads ? i % 8 * 4 : i; }

  // The lane group, which decides the part of k that this lane holds.
  static DEVICE int group() { return kQuads ? lane_index<G>() % 4 : lane_index<G>() / 16 % kGroups; }

  static DEVICE int col(int c) {
    if constexpr (G::kMatrix == Matrix::kWmmaMirrored) {
      return 2 * c + lane_index<G>() / 16;
    }
    return col_of(group(), c);
  }

  // Not for mirrored operands, whose columns don't follow the lane groups.
  static constexpr int col_of(int group, int c) { return kQuads ? 8 * (c / 2) + 2 * group + c % 2 : kCols * group + c; }

  // The operand with f applied to each of its words.
  template <class F>
  static DEVICE Operand map(Operand operand, F f) {
    UNROLL
    for (int i = 0; i < 4 * kRows * kVectors; ++i) {
      uint32_t& word = operand.vector[i / 4 / kVectors][i / 4 % kVectors].word[i % 4];
      word = f(word);
    }
    return operand;
  }

  // The sum over the lanes that share a row, in all of them.
  static DEVICE float row_sum(float value) {
    return combine_row(value, [](float a, float b) INLINE_LAMBDA { return a + b; });
  }

  static DEVICE float row_max(float value) {
    return combine_row(value, [](float a, float b) INLINE_LAMBDA { return maximum(a, b); });
  }

  // Word i of group g becomes word g of group i.
  static DEVICE Bytes16 transpose_groups(Bytes16 vector) {
    static_assert(kGroups == 4);
    exchange<1>(vector.word[0], vector.word[1]);
    exchange<1>(vector.word[2], vector.word[3]);
    exchange<2>(vector.word[0], vector.word[2]);
    exchange<2>(vector.word[1], vector.word[3]);
    return vector;
  }

  // With only the first `Used` rows of y wanted, how many of a lane's rows of y and columns of acc matter.
  template <int Used>
  static constexpr int kLiveRows = kQuads && Used <= 8 ? 1 : kRows;
  template <int Used>
  static constexpr int kLiveCols = kCols * kLiveRows<Used> / kRows;

  // With one of the two `Halves`, the second half of each row's words must be zero, and may be skipped.
  template <class T, int Used = kSize, int Halves = 2>
  static DEVICE void multiply_add(Acc& acc, const Operand& x, const Operand& y) {
    if constexpr (kQuads) {
      UNROLL
      for (int half = 0; half < Halves; ++half) {
        const uint32_t* top = x.vector[0][0].word + 2 * half;
        const uint32_t* bottom = x.vector[1][0].word + 2 * half;
        UNROLL
        for (int r = 0; r < kLiveRows<Used>; ++r) {
          float d[4] = {acc.at[0][2 * r], acc.at[0][2 * r + 1], acc.at[1][2 * r], acc.at[1][2 * r + 1]};
          const uint32_t* b = y.vector[r][0].word + 2 * half;
          instruction<T>(d, Words<4>{{top[0], bottom[0], top[1], bottom[1]}}, Words<2>{{b[0], b[1]}});
          acc.at[0][2 * r] = d[0];
          acc.at[0][2 * r + 1] = d[1];
          acc.at[1][2 * r] = d[2];
          acc.at[1][2 * r + 1] = d[3];
        }
      }
    } else {
      // AMD's D has one column in a lane, so x is the instruction's B and y its A.
      constexpr int kSteps = G::kMatrix == Matrix::kMfma32 || G::kMatrix == Matrix::kWmma32 ? 1 : 2;
      struct Steps {
        Words<4 * kVectors / kSteps> step[kSteps];
      };
      const Steps a = bit_cast<Steps>(y);
      const Steps b = bit_cast<Steps>(x);
      UNROLL
      for (int s = 0; s < min_of(kSteps, Halves); ++s) {
        instruction<T>(acc.at[0], a.step[s], b.step[s]);
      }
    }
  }

 private:
  static constexpr int kGroupDistance = kQuads ? 1 : 16;  // In lanes.

  // Of two groups that differ in `Bit`, the lower one's `high` changes places with the upper one's `low`.
  template <int Bit>
  static DEVICE void exchange(uint32_t& low, uint32_t& high) {
    const bool upper = group() & Bit;
    const uint32_t taken = from_lane_xor<G, Bit * kGroupDistance>(upper ? low : high);
    low = upper ? taken : low;
    high = upper ? high : taken;
  }

  template <class F>
  static DEVICE float combine_row(float value, F combine) {
    value = combine(value, from_lane_xor<G, kGroupDistance>(value));
    if constexpr (kQuads || G::kWave == 64) {
      value = combine(value, from_lane_xor<G, 2 * kGroupDistance>(value));
    }
    return value;
  }

  // D += A B, on the registers as the hardware takes them.
  template <class T, int N, int WordsA, int WordsB>
  static DEVICE void instruction(float (&d)[N], const Words<WordsA>& a, const Words<WordsB>& b) {
    [[maybe_unused]] constexpr bool kHalf = std::is_same_v<T, f16>;
#if VLLM_ROCM_SIM
    sim::matrix_instruction<G::kMatrix, G::kWave, kHalf, N, WordsA, WordsB>(d, a.word, b.word);
#elif VLLM_ROCM_NVIDIA
#define VLLM_ROCM_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), "r"(b.word[1]))
    if constexpr (kHalf) {
      VLLM_ROCM_MMA("f16");
    } else {
      VLLM_ROCM_MMA("bf16");
    }
#undef VLLM_ROCM_MMA
#else
    // The newer builtins take bf16 as a type, the older ones as bits.
    constexpr bool kTyped = G::kMatrix == Matrix::kMfma32 || G::kMatrix == Matrix::kWmma32;
    using Input = Native<std::conditional_t<kHalf, _Float16, std::conditional_t<kTyped, __bf16, short> >, 2 * WordsA>;
    const Input p = bit_cast<Input>(a);
    const Input q = bit_cast<Input>(b);
    auto c = bit_cast<Native<float, N> >(d);
    if constexpr (G::kMatrix == Matrix::kMfma16) {
      if constexpr (kHalf) {
        c = __builtin_amdgcn_mfma_f32_16x16x16f16(p, q, c, 0, 0, 0);
      }
      if constexpr (!kHalf) {
        c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(p, q, c, 0, 0, 0);
      }
    } else if constexpr (G::kMatrix == Matrix::kMfma32) {
      if constexpr (kHalf) {
        c = __builtin_amdgcn_mfma_f32_16x16x32_f16(p, q, c, 0, 0, 0);
      }
      if constexpr (!kHalf) {
        c = __builtin_amdgcn_mfma_f32_16x16x32_bf16(p, q, c, 0, 0, 0);
      }
    } else if constexpr (G::kMatrix == Matrix::kWmmaMirrored) {
      if constexpr (kHalf) {
        c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(p, q, c);
      }
      if constexpr (!kHalf) {
        c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(p, q, c);
      }
    } else if constexpr (G::kMatrix == Matrix::kWmma16) {
      if constexpr (kHalf) {
        c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(p, q, c);
      }
      if constexpr (!kHalf) {
        c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(p, q, c);
      }
    } else {
      static_assert(G::kMatrix == Matrix::kWmma32);
      if constexpr (kHalf) {
        c = __builtin_amdgcn_wmma_f32_16x16x32_f16(false, p, false, q, 0, c, false, false);
      }
      if constexpr (!kHalf) {
        c = __builtin_amdgcn_wmma_f32_16x16x32_bf16(false, p, false, q, 0, c, false, false);
      }
    }
    UNROLL
    for (int e = 0; e < N; ++e) {
      d[e] = c[e];
    }
#endif
  }
};

}  // namespace vllm_rocm
