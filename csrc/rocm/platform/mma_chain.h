// Feeds one matrix product from another, as attention does: acc becomes the x operand in place, and the
// y operand is read transposed from LDS. Here k counts the first product's columns, in one or two tiles of 16.
#pragma once

#include "platform/mma.h"
#include "platform/packed.h"

namespace vllm_rocm {

template <class G>
struct MatrixChain {
  using Tile = MatrixTile<G>;
  using Operand = typename Tile::Operand;
  using Acc = typename Tile::Acc;

  static constexpr bool kMirrored = G::kMatrix == Matrix::kWmmaMirrored;
  static constexpr int kHalfWords = 2 * Tile::kVectors;  // Of a row, for one tile of k.

  // Makes one tile of row r's k from `pairs`: a lane's columns of acc, already rounded and packed.
  static DEVICE void to_operand(Operand& operand, int r, int half, const uint32_t* pairs) {
    UNROLL
    for (int i = 0; i < Tile::kCols / 2; ++i) {
      if constexpr (kMirrored) {  // Its two half-waves each hold half of the columns, and both need all.
        const uint32_t other = from_lane_xor<G, 16>(pairs[i]);
        const bool upper = lane_index<G>() >= 16;
        word(operand, r, half, i) = upper ? other : pairs[i];
        word(operand, r, half, i + 4) = upper ? pairs[i] : other;
      } else {
        word(operand, r, half, i) = pairs[i];
      }
    }
  }

  // Four y operands, for 64 columns of a row-major [k, columns] tile of 16-bit values, in the k order of to_operand.
  template <int Halves>
  static DEVICE void load_transposed(Operand (&y)[4], const char* tile, int pitch) {
    UNROLL
    for (int half = 0; half < Halves; ++half) {
      if constexpr (Tile::kQuads) {
        UNROLL
        for (int t = 0; t < 4; ++t) {
          const Bytes16 w = transposed_block(tile + 16 * half * pitch + 32 * t, pitch);
          word(y[t], 0, half, 0) = w.word[0];
          word(y[t], 0, half, 1) = w.word[1];
          word(y[t], 1, half, 0) = w.word[2];
          word(y[t], 1, half, 1) = w.word[3];
        }
      } else {
        // The order of columns is free too, so a lane reads four adjacent ones and distributes them over the four
        // operands.
        const char* source = tile + 8 * Tile::row(0) + 16 * half * pitch;
        UNROLL
        for (int i = 0; i < kHalfWords; ++i) {
          const auto a = load<Words<2>>(source + k_of(2 * i) * pitch);
          const auto b = load<Words<2>>(source + k_of(2 * i + 1) * pitch);
          UNROLL
          for (int t = 0; t < 4; ++t) {
            word(y[t], 0, half, i) = join_halves(a.word[t / 2], b.word[t / 2], t % 2);
          }
        }
      }
    }
  }

  // Calls f(column, value, next value) for row r's even columns of the four products with those operands.
  template <class F>
  static DEVICE void for_each_pair(const Acc* acc, int r, F f) {
    UNROLL
    for (int i = 0; i < 2 * Tile::kCols; ++i) {
      if constexpr (Tile::kQuads) {
        const int t = i / 2;
        const int c = i % 2 * 2;
        f(16 * t + Tile::col(c), acc[t].at[r][c], acc[t].at[r][c + 1]);
      } else {
        const int c = i / 2;
        const int t = i % 2 * 2;
        f(4 * Tile::col(c) + t, acc[t].at[r][c], acc[t + 1].at[r][c]);
      }
    }
  }

  // Stores an x operand in 1 KiB of LDS, in the order that the instruction wants and with no bank conflict.
  // A lane reads back only what it wrote, so this needs no barrier.
  static DEVICE void store_to_lds(char* slot, const Operand& x) {
    UNROLL
    for (int i = 0; i < Tile::kRows * Tile::kVectors; ++i) {
      Bytes16 vector;
      UNROLL
      for (int w = 0; w < 4; ++w) {
        vector.word[w] = lds_word(x, i, w);
      }
      store(slot + lds_offset(i), vector);
    }
  }
  static DEVICE Operand load_from_lds(const char* slot) {
    Operand x;
    UNROLL
    for (int i = 0; i < Tile::kRows * Tile::kVectors; ++i) {
      const Bytes16 vector = load<Bytes16>(slot + lds_offset(i));
      UNROLL
      for (int w = 0; w < 4; ++w) {
        lds_word(x, i, w) = vector.word[w];
      }
    }
    return x;
  }

 private:
  static DEVICE uint32_t& word(Operand& operand, int r, int half, int i) {
    return operand.vector[r][(half * kHalfWords + i) / 4].word[(half * kHalfWords + i) % 4];
  }

  // The k of a lane's element e in one tile.
  static DEVICE int k_of(int e) { return kMirrored ? 2 * (e % 8) + e / 8 : Tile::col(e); }

  static DEVICE int lds_offset(int i) {
    constexpr int kLanes = kMirrored ? 16 : G::kWave;
    return 16 * (i * kLanes + lane_index<G>() % kLanes);
  }
  template <class O>
  static DEVICE auto& lds_word(O& x, int i, int w) {
    if constexpr (Tile::kQuads) {
      return x.vector[w % 2][0].word[2 * i + w / 2];
    } else {
      return x.vector[0][i].word[w];
    }
  }

  // ldmatrix.trans on a 16 x 16 block: the lane's two k pairs of column row(0), then of column row(1).
  static DEVICE Bytes16 transposed_block(const char* block, int pitch) {
    Bytes16 out;
#if VLLM_ROCM_NVIDIA
    const char* source = block + lane_index<G>() % 16 * pitch + lane_index<G>() / 16 * 16;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out.word[0]), "=r"(out.word[1]), "=r"(out.word[2]), "=r"(out.word[3])
                 : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(source))));
#else
    for (int i = 0; i < 4; ++i) {
      const char* at = block + Tile::col(i % 2 * 2) * pitch + 2 * Tile::row(i / 2);
      out.word[i] = load<uint16_t>(at) | uint32_t{load<uint16_t>(at + pitch)} << 16;
    }
#endif
    return out;
  }
};

}  // namespace vllm_rocm
