// Attention's two products on the matrix tile. A lane keeps its query rows through S, P and O, so P never leaves it.
#pragma once

#include "attention/kernel_list.h"
#include "platform/mma_chain.h"

namespace vllm_rocm {

template <class G, class T, int Head, int Keys, bool Decode>
class MatrixProducts {
  using Tile = MatrixTile<G>;
  using Chain = MatrixChain<G>;
  using Operand = typename Tile::Operand;
  using Acc = typename Tile::Acc;

  static constexpr AttentionShape kShape = attention_shape(G::kSimd, Head, Decode);
  static constexpr int kKPitch = attention_footprint(G::kSimd, kShape, Head, Keys, 1).k_pitch;
  static constexpr int kVPitch = attention_footprint(G::kSimd, kShape, Head, Keys, 1).v_pitch;
  static constexpr int kRowTiles = kShape.wave_rows / 16;
  static constexpr int kKeyTiles = Keys / 16;
  static constexpr int kSteps = Head / 32;
  static constexpr int kValueWaves = kShape.value_waves;
  static constexpr int kValueGroups = Head / 64 / kValueWaves;
  static constexpr int kStepsInLds = kShape.q_in_lds ? kSteps : 0;

  // Left to itself, the compiler would read a whole tile of LDS ahead, and spill.
  static constexpr bool kFewRegisters = G::kSimd.registers <= 256;

 public:
  static constexpr int kRows = kRowTiles * Tile::kRows;    // In one lane.
  static constexpr int kScores = kKeyTiles * Tile::kCols;  // Of each of those rows.

  struct KLayout {
    static DEVICE int at(int key, int vector) { return key * kKPitch + 16 * vector; }
  };
  struct VLayout {
    static DEVICE int at(int key, int vector) { return key * kVPitch + 16 * vector; }
  };

  static DEVICE int first_row() { return wave_index<G>() / kValueWaves * 16 * kRowTiles; }
  static DEVICE int row(int r) { return first_row() + 16 * (r / Tile::kRows) + Tile::row(r % Tile::kRows); }
  static DEVICE int key(int c) { return 16 * (c / Tile::kCols) + Tile::col(c % Tile::kCols); }
  static DEVICE float row_max(float value) { return Tile::row_max(value); }
  static DEVICE float row_sum(float value) { return Tile::row_sum(value); }

  template <class RowAddress>
  DEVICE void load_queries(RowAddress address_of) {
    UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      const char* rows[Tile::kRows];
      UNROLL
      for (int r = 0; r < Tile::kRows; ++r) {
        rows[r] = address_of(row(i * Tile::kRows + r));
      }
      UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const Operand q = operand([&](int r) INLINE_LAMBDA { return rows[r] + 64 * step; });
        if (step < kStepsInLds) {
          Chain::store_to_lds(q_slot(i, step), q);  // Waves that share these rows write the same bytes.
        } else {
          q_[i][step - kStepsInLds] = q;
        }
        // With a single lane group, a whole row of 256 on its way to LDS would take half of the registers.
        if (Tile::kGroups == 1 && step % 4 == 3) {
          scheduling_barrier();
        }
      }
    }
  }

  DEVICE void score(const char* k_tile, float (&scores)[kRows][kScores]) const {
    score(k_tile, scores, [](int) INLINE_LAMBDA {});
  }

  // Calls between(0 .. kInterleaveSlots - 1), spread over the matrix instructions, which run beside it.
  static constexpr int kInterleaveSlots = kSteps * kKeyTiles;
  template <class Between>
  DEVICE void score(const char* k_tile, float (&scores)[kRows][kScores], Between between) const {
    Acc acc[kRowTiles][kKeyTiles] = {};
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Operand q[kRowTiles];
      UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        if (step < kStepsInLds) {
          q[i] = Chain::load_from_lds(q_slot(i, step));
        } else {
          q[i] = q_[i][step - kStepsInLds];
        }
      }
      UNROLL
      for (int j = 0; j < kKeyTiles; ++j) {
        const Operand k =
            operand([&](int r) INLINE_LAMBDA { return k_tile + KLayout::at(16 * j + Tile::row(r), 4 * step); });
        UNROLL
        for (int i = 0; i < kRowTiles; ++i) {
          Tile::template multiply_add<T>(acc[i][j], q[i], k);
        }
        between(step * kKeyTiles + j);
        alu_scheduling_barrier();
      }
      if constexpr (kFewRegisters) {
        scheduling_barrier();
      }
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNROLL
      for (int c = 0; c < kScores; ++c) {
        scores[r][c] = acc[r / Tile::kRows][c / Tile::kCols].at[r % Tile::kRows][c % Tile::kCols];
      }
    }
  }

  DEVICE void rescale(int r, float factor) {
    UNROLL
    for (int j = 0; j < 4 * kValueGroups; ++j) {
      UNROLL
      for (int c = 0; c < Tile::kCols; ++c) {
        out_[r / Tile::kRows][j].at[r % Tile::kRows][c] *= factor;
      }
    }
  }

  DEVICE void accumulate(const uint32_t (&pairs)[kRows][kScores / 2], const char* v_tile) {
    constexpr int kHalves = Chain::kMirrored ? 1 : min_of(kKeyTiles, 2);
    UNROLL
    for (int j = 0; j < kKeyTiles; j += kHalves) {
      Operand p[kRowTiles] = {};
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        UNROLL
        for (int half = 0; half < kHalves; ++half) {
          Chain::to_operand(p[r / Tile::kRows], r % Tile::kRows, half, pairs[r] + (j + half) * Tile::kCols / 2);
        }
      }
      UNROLL
      for (int group = 0; group < kValueGroups; ++group) {
        Operand v[4] = {};
        Chain::template load_transposed<kHalves>(v, v_tile + VLayout::at(16 * j, first_value() / 8 + 8 * group),
                                                 kVPitch);
        UNROLL
        for (int t = 0; t < 4; ++t) {
          UNROLL
          for (int i = 0; i < kRowTiles; ++i) {
            Tile::template multiply_add<T, 16, kHalves>(out_[i][4 * group + t], p[i], v[t]);
          }
        }
        if constexpr (kFewRegisters) {
          scheduling_barrier();
        }
      }
    }
  }

  // Calls f(dimension, value, next value) for this lane's even dimensions of row r.
  template <class F>
  DEVICE void for_each_output(int r, F f) const {
    UNROLL
    for (int group = 0; group < kValueGroups; ++group) {
      Chain::for_each_pair(out_[r / Tile::kRows] + 4 * group, r % Tile::kRows,
                           [&](int d, float a, float b) INLINE_LAMBDA { f(first_value() + 64 * group + d, a, b); });
    }
  }

 private:
  static DEVICE int first_value() { return wave_index<G>() % kValueWaves * 64 * kValueGroups; }
  static DEVICE char* q_slot(int i, int step) {
    return lds<char>() + ((first_row() / 16 + i) * kStepsInLds + step) * 1024;
  }

  // From the 32 elements at start(r) in each of the lane's rows.
  template <class Start>
  static DEVICE Operand operand(Start start) {
    Operand out;
    UNROLL
    for (int r = 0; r < Tile::kRows; ++r) {
      UNROLL
      for (int i = 0; i < Tile::kVectors; ++i) {
        out.vector[r][i] = load<Bytes16>(start(r) + 16 * (i * Tile::kGroups + Tile::group()));
      }
    }
    return out;
  }

  Operand q_[kRowTiles][max_of(1, kSteps - kStepsInLds)];
  Acc out_[kRowTiles][4 * kValueGroups] = {};
};

}  // namespace vllm_rocm
