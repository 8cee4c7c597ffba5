// A wave's product of one step of a row tile, in any format, by up to eight tokens in LDS.
//
// Four lanes share a row, and each has four of its 16 vectors. That is how the matrix unit takes them on CDNA, so it
// serves there, and dot2 elsewhere. The weights are rounded once to T, by the tiled GEMM's decoders.
#pragma once

#include "gemm/tiled/weights.h"
#include "gemm/two_level/row.h"
#include "hyper/launch.h"
#include "platform/mma.h"
#include "platform/packed.h"

namespace vllm_rocm {

// G, without a matrix unit whose lanes lie otherwise.
template <class G>
using StepGpu = Gpu<G::kWave, G::kSimd.k_groups == 4 ? G::kMatrix : Matrix{}>;

template <class G>
struct StepLanes {
  static constexpr bool kHasMatrix = G::kSimd.has_matrix();
  static constexpr int kRows = 4 * kTileRows / G::kWave;  // A second is eight rows after the first.

  static DEVICE uint32_t row() {
    if constexpr (kHasMatrix) {
      return MatrixTile<G>::row(0);
    }
    return lane_index<G>() / 4;
  }

  static DEVICE uint32_t quarter() {
    if constexpr (kHasMatrix) {
      return MatrixTile<G>::group();
    }
    return lane_index<G>() % 4;
  }
};

// A lane's weights of one step. Its vector j meets the vector of X that lies at place 4 j + quarter in LDS.
template <class G, class Format, int Span>
class StepWeights {
  using Lanes = StepLanes<G>;

 public:
  static DEVICE uint32_t place_of(uint32_t vector) { return vector; }

  DEVICE void read(const HyperWeight& weight, uint32_t first_row, uint32_t step) {
    UNROLL
    for (int r = 0; r < Lanes::kRows; ++r) {
      rows_[r] = {{weight.w, first_row, first_row, weight.vectors, weight.groups, {}}, {Lanes::row(), 8u * r}};
      fetched_[r].codes.read(rows_[r], {4 * step}, Lanes::quarter());
      fetched_[r].groups.read(rows_[r], weight.groups, {4 * step});
    }
  }

  template <class T>
  DEVICE Bytes16 vector(const HyperWeight& weight, int r, int j) const {
    return dequantized<T, Format>(fetched_[r].decoder(rows_[r], weight.groups, j), fetched_[r].codes.at(j, 0));
  }

 private:
  TileRow<Format> rows_[Lanes::kRows];
  Fetched<Format, 4, 4, Span> fetched_[Lanes::kRows];
};

template <class G, int Span>
class StepWeights<G, DenseFormat, Span> {
  using Lanes = StepLanes<G>;

 public:
  static DEVICE uint32_t place_of(uint32_t vector) { return vector; }

  // Past the last row, a lane repeats that one.
  DEVICE void read(const HyperWeight& weight, uint32_t first_row, uint32_t step) {
    first_ = step * kStepVectors;
    unrolled<Lanes::kRows, 4>([&](int r, int j) INLINE_LAMBDA {
      const DenseRow row(weight.w, min_of(first_row + Lanes::row() + 8 * r, weight.rows - 1), false);
      loads_[r][j].read(row, weight.groups, first_ + 4 * j, Lanes::quarter(), weight.vectors);
    });
  }

  template <class T>
  DEVICE Bytes16 vector(const HyperWeight& weight, int r, int j) const {
    DenseStage<4>::Load load = loads_[r][j];
    load.drop_overhang(first_ + 4 * j, Lanes::quarter(), weight.vectors);
    return load.words;
  }

 private:
  uint32_t first_;
  DenseStage<4>::Load loads_[Lanes::kRows][4];
};

// A lane has a whole chunk, so X is transposed in LDS.
template <class G, int Span>
class StepWeights<G, TwoLevelFormat, Span> {
  using Lanes = StepLanes<G>;

 public:
  static DEVICE uint32_t place_of(uint32_t vector) { return vector % 4 * 4 + vector / 4; }

  DEVICE void read(const HyperWeight& weight, uint32_t first_row, uint32_t step) {
    const auto row = TwoLevelRow::of(weight.w.data, weight.type, weight.vectors, first_row, Lanes::row());
    with_decoder(weight.type.index(), [&](auto type) INLINE_LAMBDA {
      using Decoder = typename decltype(type)::type;
      const ChunkReader<Decoder, false> reader(row.for_one_use(), Lanes::quarter());
      Decoder decoders[Lanes::kRows];
      uint32_t blocks[Lanes::kRows];
      UNROLL
      for (uint32_t r = 0; r < Lanes::kRows; ++r) {
        reader.template read_codes<false>(decoders[r], step, {0, 8 * r});
        reader.read_entry(decoders[r], step, {0, 8 * r});
        blocks[r] = reader.read_block(step, {0, 8 * r});
      }
      UNROLL
      for (int r = 0; r < Lanes::kRows; ++r) {
        chunks_[r] = ExpandedChunk::of(decoders[r], blocks[r]);
      }
    });
  }

  template <class T>
  DEVICE Bytes16 vector(const HyperWeight&, int r, int j) const {
    return ExpandedChunk::rounded<T>(chunks_[r].bytes[j], chunks_[r].parts[j / 2]);
  }

 private:
  ExpandedChunk chunks_[Lanes::kRows];
};

inline constexpr int kStagedFactorOffset = 16 * kStepVectors;

// A wave's sums. Those of the tokens that a tile lacks mean nothing.
template <class G, class T>
class StepSums {
  using Lanes = StepLanes<G>;
  static constexpr int kRows = Lanes::kRows;
  static constexpr int kColumns = Lanes::kHasMatrix ? 4 / kRows : kHyperTokens;

 public:
  // With `HasFactors`, each token's products are multiplied by the factor that was staged with it.
  template <bool HasFactors, class Weights>
  DEVICE void add(const Weights& weights, const HyperWeight& weight, const StagedStep& x, uint32_t tokens) {
    Bytes16 w[4][kRows];
    unrolled<4, kRows>([&](int j, int r) INLINE_LAMBDA { w[j][r] = weights.template vector<T>(weight, r, j); });
    const auto vector = [&](uint32_t token, int j)
                            INLINE_LAMBDA { return load<Bytes16>(x.tokens[token] + 16 * (4 * j + Lanes::quarter())); };
    const auto factor = [&](uint32_t token) INLINE_LAMBDA {
      return HasFactors ? load<float>(x.tokens[token] + kStagedFactorOffset) : 1.0f;
    };
    if constexpr (Lanes::kHasMatrix) {
      using Tile = MatrixTile<G>;
      typename Tile::Acc products{};
      UNROLL
      for (int j = 0; j < 4; ++j) {
        typename Tile::Operand rows;
        typename Tile::Operand columns{};
        UNROLL
        for (int r = 0; r < kRows; ++r) {
          rows.vector[r][0] = w[j][r];
        }
        columns.vector[0][0] = vector(Lanes::row() % kHyperTokens, j);
        Tile::template multiply_add<T, kHyperTokens>(products, rows, columns);
      }
      unrolled<kColumns, kRows>([&](int c, int r) INLINE_LAMBDA {
        sums_[c][r] = fused_multiply_add(products.at[r][c], factor(Tile::col(c) % kHyperTokens), sums_[c][r]);
      });
    } else {
      UNROLL
      for (uint32_t token = 0; token < kHyperTokens; ++token) {
        if (token < tokens) {
          float products[1][kRows] = {};
          UNROLL
          for (int j = 0; j < 4; ++j) {
            add_products<T>(products, w[j], {vector(token, j)});
          }
          UNROLL
          for (int r = 0; r < kRows; ++r) {
            sums_[token][r] = fused_multiply_add(products[0][r], factor(token), sums_[token][r]);
          }
        }
      }
    }
  }

  DEVICE void put(HyperSums& to) const {
    unrolled<kColumns, kRows>([&](int c, int r) INLINE_LAMBDA {
      if constexpr (Lanes::kHasMatrix) {
        if (const int token = MatrixTile<G>::col(c); token < kHyperTokens) {
          to.products[token][Lanes::row() + 8 * r] = sums_[c][r];
        }
      } else if (const float sum = sum_over_lanes<G, 4>(sums_[c][r]); Lanes::quarter() == 0) {
        to.products[c][Lanes::row() + 8 * r] = sum;
      }
    });
  }

 private:
  float sums_[kColumns][kRows] = {};
};

// A workgroup's tokens, and its tile of rows or of columns. Neighbours share that tile, which is then in the cache.
struct HyperTile {
  uint32_t index;
  uint32_t first_token;
  uint32_t tokens;

  DEVICE HyperTile(const StreamShares& shares, Block block)
      : index(shares.token_tiles.divide(block.index)),
        first_token((block.index - index * shares.token_tiles.value) * kHyperTokens),
        tokens(min_of<uint32_t>(shares.tokens - first_token, kHyperTokens)) {}

  // Past its last token a tile repeats that one.
  DEVICE uint32_t token(uint32_t t) const { return first_token + min_of(t, tokens - 1); }
};

}  // namespace vllm_rocm
