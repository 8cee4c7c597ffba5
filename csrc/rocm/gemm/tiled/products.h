// A wave's Tokens x Rows sums in the tiled GEMM, on the matrix unit or on dot2. Both kinds have the same members:
//
//   kLaneRows, row(i)        the rows of W that a lane holds
//   kLaneTokens, token(c)    the tokens for which it holds their sums
//   kGroups, group()         the lane groups that share a row's k
//   x_row()                  the first token that a lane reads from LDS
//   add(w, x, tokens)        multiplies kVectors vectors of each of those rows by those of X in LDS
#pragma once

#include "gemm/kernel_list.h"
#include "platform/mma.h"
#include "platform/packed.h"

namespace vllm_rocm {

template <class G, class T, int Tokens, int Rows, int Pitch>
class MatrixProducts {
  using Tile = MatrixTile<G>;

 public:
  static constexpr int kLaneRows = Rows / 16 * Tile::kRows;
  static constexpr int kLaneTokens = Tokens / 16 * Tile::kCols;
  static constexpr int kGroups = Tile::kGroups;
  static constexpr int kVectors = Tile::kVectors;

  static DEVICE int row(int i) { return 16 * (i / Tile::kRows) + Tile::row(i % Tile::kRows); }
  static DEVICE int token(int c) { return 16 * (c / Tile::kCols) + Tile::col(c % Tile::kCols); }
  static DEVICE int group() { return Tile::group(); }
  static DEVICE int x_row() { return Tile::row(0); }

  DEVICE float sum(int i, int c) const {
    return sums_[i / Tile::kRows][c / Tile::kCols].at[i % Tile::kRows][c % Tile::kCols];
  }

  // A tile that is not full skips its empty chunks, so one more token never costs a whole tile.
  DEVICE void add(const Bytes16 (&w)[kVectors][kLaneRows], const char* x, int tokens) {
    typename Tile::Operand weights[Rows / 16];
    unrolled<kVectors, kLaneRows>([&](int v, int i)
                                      INLINE_LAMBDA { weights[i / Tile::kRows].vector[i % Tile::kRows][v] = w[v][i]; });
    UNROLL
    for (int first = 0; first < Tokens; first += kTiledTokenChunk) {
      if (first > 0 && first >= tokens) {
        break;
      }
      UNROLL
      for (int j = first / 16; j < (first + kTiledTokenChunk) / 16; ++j) {
        typename Tile::Operand operand;
        unrolled<Tile::kRows, kVectors>([&](int r, int v) INLINE_LAMBDA {
          operand.vector[r][v] = load<Bytes16>(x + (16 * j + Tile::row(r)) * Pitch + 16 * v * kGroups);
        });
        UNROLL
        for (int i = 0; i < Rows / 16; ++i) {
          Tile::template multiply_add<T>(sums_[i][j], weights[i], operand);
        }
        if constexpr (!G::kSimd.separate_matrix_unit) {
          // LLVM treats such an instruction as plain arithmetic, and would sink it and its operands below every branch.
          unrolled<Rows / 16, Tile::kCols>([&](int i, int c) INLINE_LAMBDA { anchor(sums_[i][j].at[0][c]); });
        }
      }
    }
  }

 private:
  typename Tile::Acc sums_[Rows / 16][Tokens / 16] = {};
};

// A lane has rows of its own, so each weight is decoded once, and all lanes read the same X.
template <class G, class T, int Tokens, int Rows, int Pitch, bool IsDense>
class DotProducts {
 public:
  static constexpr int kLaneRows = Rows / G::kWave;
  static constexpr int kLaneTokens = Tokens;
  static constexpr int kGroups = 1;
  static constexpr int kVectors = 1;

  static DEVICE int row(int i) { return i * G::kWave + lane_index<G>(); }
  static DEVICE int token(int c) { return c; }
  static DEVICE int group() { return 0; }
  static DEVICE int x_row() { return 0; }

  DEVICE float sum(int i, int c) const { return sums_[c / kBatch][c % kBatch][i]; }

  DEVICE void add(const Bytes16 (&w)[kVectors][kLaneRows], const char* x, int) {
    Batch next = read(x, 0);
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Batch now = next;
      if (step + 1 < kSteps) {
        next = read(x, step + 1);
      }
      Words<kWords> weights[kLaneRows];
      unrolled<kLaneRows, kWords>([&](int i, int word) INLINE_LAMBDA {
        weights[i].word[word] = w[0][i].word[step / kBatches * kWords + word];
      });
      auto& sums = sums_[step % kBatches];
      add_products<T>(sums, weights, now.words);
      // Reading all of X at once would spill.
      unrolled<kBatch, kLaneRows>([&](int t, int i) INLINE_LAMBDA { anchor(sums[t][i]); });
      scheduling_barrier();
    }
  }

 private:
  // Without dot2, bf16 weights are widened first, and a stage of dense weights is large. Many rows of either leave
  // registers for half a vector at a time.
  static constexpr int kWords = (std::is_same_v<T, bf16> || IsDense) && kLaneRows > 2 ? 2 : 4;
  static constexpr int kBatch = 2;  // Tokens that are read while the ones before them are multiplied.
  static constexpr int kBatches = Tokens / kBatch;
  static constexpr int kSteps = kBatches * 4 / kWords;

  struct Batch {
    Words<kWords> words[kBatch];
  };

  static DEVICE Batch read(const char* x, int step) {
    Batch out;
    UNROLL
    for (int t = 0; t < kBatch; ++t) {
      out.words[t] = load<Words<kWords>>(x + (step % kBatches * kBatch + t) * Pitch + step / kBatches * 4 * kWords);
    }
    return out;
  }

  float sums_[kBatches][kBatch][kLaneRows] = {};
};

}  // namespace vllm_rocm
