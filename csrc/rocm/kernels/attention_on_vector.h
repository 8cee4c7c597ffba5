// Attention's two products as register tiles of dot2 or FMA, for archs without a matrix unit.
//
//   eight neighbouring lanes share kRows query rows
//   S   lane j takes keys j, j + 8, ... over the whole head
//   O   lane j takes runs j, j + 8, ... of the head over all the keys, so P visits each of the eight in turn, by DPP
#pragma once

#include "kernels/dot_gemm.h"
#include "plan/attention_tiles.h"

namespace vllm_rocm {

template <class G, class T, int Head, int Keys, bool Decode>
class VectorAttention {
  static constexpr int kLanes = kVectorRowLanes, kRowBytes = 2 * Head, kRuns = Head / 8 / kLanes;
  static constexpr int kWaveRows = attention_shape(G::kMatrix, G::kWave, Head, Decode).wave_rows;

  // bf16 must be widened, which at the largest head leaves registers for half a run at a time.
  static constexpr int kReadWords = std::is_same_v<T, bf16> && Head == 256 ? 2 : 4;

 public:
  static constexpr int kRows = kWaveRows * kLanes / G::kWave;  // In one lane.
  static constexpr int kScores = Keys / kLanes;                // Of each of those rows.

  // The eight lanes read one run of eight keys at once, so each key's runs are in another order.
  struct KLayout {
    static DEVICE int at(int key, int run) { return key * kRowBytes + 16 * (run ^ key % kLanes); }
  };
  struct VLayout {
    static DEVICE int at(int key, int run) { return key * kRowBytes + 16 * run; }
  };

  static DEVICE int first_row() { return wave_index<G>() * kWaveRows; }
  static DEVICE int row(int r) { return static_cast<unsigned>(thread_index()) / kLanes * kRows + r; }
  static DEVICE int key(int c) { return kLanes * c + member(); }
  static DEVICE float row_sum(float value) { return sum_over_lanes<G, kLanes>(value); }
  static DEVICE float row_max(float value) { return max_over_lanes<G, kLanes>(value); }

  // A barrier comes before the first score.
  template <class RowAddress>
  DEVICE void load_queries(RowAddress address_of) {
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const char* from = address_of(row(r)) + 16 * member();
      UNROLL
      for (int i = 0; i < kRuns; ++i)
        store(query(r) + 16 * (member() + kLanes * i), load<Bytes16>(from + 16 * kLanes * i));
      keep_order();  // All the rows at once would spill.
    }
  }

  DEVICE void score(const char* k_tile, float (&scores)[kRows][kScores]) const {
    UNROLL
    for (int i = 0; i < kRows * kScores; ++i) scores[i / kScores][i % kScores] = 0.0f;
    NO_UNROLL
    for (int run = 0; run < kLanes; ++run) {
      UNROLL
      for (int i = 0; i < kRuns * 4 / kReadWords; ++i) {
        const int offset = 16 * kLanes * (i * kReadWords / 4) + 4 * (i * kReadWords % 4);
        Words<kReadWords> q[kRows], k[kScores];
        UNROLL
        for (int r = 0; r < kRows; ++r) q[r] = load<Words<kReadWords>>(query(r) + 16 * run + offset);
        UNROLL
        for (int c = 0; c < kScores; ++c)
          k[c] = load<Words<kReadWords>>(k_tile + KLayout::at(member(), run) + kLanes * c * kRowBytes + offset);
        add_products<T>(scores, k, q);
        UNROLL
        for (int j = 0; j < kRows * kScores; ++j)
          scores[j / kScores][j % kScores] = computed_here(scores[j / kScores][j % kScores]);
        keep_order();
      }
    }
  }

  DEVICE void rescale(int r, float factor) {
    UNROLL
    for (float& value : out_[r]) value *= factor;
  }

  DEVICE void accumulate(uint32_t (&weights)[kRows][kScores / 2], const char* v_tile) {
    int owner = member();  // The lane whose weights this one holds.
    NO_UNROLL
    for (int turn = 0; turn < kLanes; ++turn) {
      UNROLL
      for (int i = 0; i < kScores / 2 * kRuns; ++i) {
        const int pair = i / kRuns, run = i % kRuns;
        const char* values = v_tile + VLayout::at(owner + 2 * kLanes * pair, member() + kLanes * run);
        const Bytes16 a = load<Bytes16>(values), b = load<Bytes16>(values + kLanes * kRowBytes);
        UNROLL
        for (int e = 0; e < 8; ++e) {
          UNROLL
          for (int r = 0; r < kRows; ++r) {
            float& sum = out_[r][8 * run + e];
            sum = computed_here(dot2_across<T>(weights[r][pair], a.word[e / 2], b.word[e / 2], e % 2, sum));
          }
        }
        keep_order();
      }
      // A Gray code over the exchanges that DPP has: 1, 2, 1, 7, 1, 2, 1.
      if (turn % 2 == 0) {
        pass_on<1>(weights, owner);
      } else if (turn % 4 == 1) {
        pass_on<2>(weights, owner);
      } else {
        pass_on<7>(weights, owner);
      }
    }
  }

  // Calls f(dimension, value, next value) for this lane's even dimensions of row r.
  template <class F>
  DEVICE void each_output(int r, F f) const {
    UNROLL
    for (int i = 0; i < 8 * kRuns; i += 2) f(8 * (member() + kLanes * (i / 8)) + i % 8, out_[r][i], out_[r][i + 1]);
  }

 private:
  static DEVICE int member() { return static_cast<unsigned>(thread_index()) % kLanes; }
  static DEVICE char* query(int r) { return lds<char>() + row(r) * kRowBytes; }

  template <int Mask>
  static DEVICE void pass_on(uint32_t (&weights)[kRows][kScores / 2], int& owner) {
    owner ^= Mask;
    UNROLL
    for (auto& row : weights) {
      UNROLL
      for (uint32_t& pair : row) pair = from_lane_xor<G, Mask>(pair);
    }
  }

  float out_[kRows][8 * kRuns] = {};
};

}  // namespace vllm_rocm
