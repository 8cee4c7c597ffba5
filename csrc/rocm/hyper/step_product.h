// A wave's product of one step of a row tile, in any format, by up to eight tokens in LDS.
//
// Four lanes share a row, and each has four of its 16 vectors. That is how the matrix unit takes them on CDNA, so it
// serves there, and dot2 elsewhere. As in the block GEMM, codes become exact 16-bit floats, and a scale multiplies
// their sum. Only the two-level types are rounded to T, so that all of them share the code behind one short branch.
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
  static constexpr int kScaleVectors = Span / kChunkColumns;  // So many of a lane's vectors share a scale.
  template <class T>
  static constexpr float kDivisor = std::is_same_v<T, bf16> ? kBf16Divisor : Format::kF16Divisor;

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
    return fetched_[r].decoder(rows_[r], weight.groups, j).template vector<T>(fetched_[r].codes.at(j, 0));
  }

  DEVICE float scale(const HyperWeight& weight, int r, int j) const {
    return fetched_[r].decoder(rows_[r], weight.groups, j).scale;
  }

 private:
  TileRow<Format> rows_[Lanes::kRows];
  Fetched<Format, 4, 4, Span> fetched_[Lanes::kRows];
};

// For vectors that hold the weights themselves.
struct Unscaled {
  static constexpr int kScaleVectors = 4;
  template <class T>
  static constexpr float kDivisor = 1.0f;

  static DEVICE float scale(const HyperWeight&, int, int) { return 1.0f; }
};

template <class G, int Span>
class StepWeights<G, DenseFormat, Span> : public Unscaled {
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
class StepWeights<G, TwoLevelFormat, Span> : public Unscaled {
  using Lanes = StepLanes<G>;

 public:
  static DEVICE uint32_t place_of(uint32_t vector) { return vector % 4 * 4 + vector / 4; }

  DEVICE void read(const HyperWeight& weight, uint32_t first_row, uint32_t step) {
    const auto row = TwoLevelRow::of(weight.w.data, weight.type, weight.vectors, first_row, Lanes::row());
    with_decoder(weight.type.index(), [&](auto type) INLINE_LAMBDA {
      using Decoder = typename decltype(type)::type;
      const ChunkReader<Decoder, false> reader(row.for_one_use(), materialize(Lanes::quarter()));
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

// A wave's sums. Those of the tokens that a tile lacks mean nothing. With `HasFactors`, each token's products are
// multiplied by the factor that was staged with it.
template <class G, class T, class Weights, bool HasFactors>
class StepSums {
  using Lanes = StepLanes<G>;
  static constexpr int kRows = Lanes::kRows;
  static constexpr int kColumns = Lanes::kHasMatrix ? 4 / kRows : kHyperTokens;
  static constexpr int kVectors = Weights::kScaleVectors;

 public:
  DEVICE void add(const Weights& weights, const HyperWeight& weight, const StagedStep& x, uint32_t tokens) {
    UNROLL
    for (int first = 0; first < 4; first += kVectors) {
      Group group;
      group.first = first;
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        group.scales[r] = weights.scale(weight, r, first);
      }
      unrolled<kVectors, kRows>(
          [&](int j, int r) INLINE_LAMBDA { group.w[j][r] = weights.template vector<T>(weight, r, first + j); });
      if constexpr (Lanes::kHasMatrix) {
        add_on_matrix(group, x);
      } else {
        add_on_dot2(group, x, tokens);
      }
    }
  }

  DEVICE void put(HyperSums& to, uint32_t tokens) const {
    unrolled<kColumns, kRows>([&](uint32_t c, int r) INLINE_LAMBDA {
      const float own = sums_[c][r] * Weights::template kDivisor<T>;
      if constexpr (Lanes::kHasMatrix) {
        if (const int token = MatrixTile<G>::col(c); token < kHyperTokens) {
          to.products[token][Lanes::row() + 8 * r] = own;
        }
      } else if (c < tokens) {
        if (const float sum = sum_over_lanes<G, 4>(own); Lanes::quarter() == 0) {
          to.products[c][Lanes::row() + 8 * r] = sum;
        }
      }
    });
  }

 private:
  // A lane's vectors under one scale, from its vector `first` on.
  struct Group {
    Bytes16 w[kVectors][kRows];
    float scales[kRows];
    int first;

    DEVICE Bytes16 x_of(const char* token, int j) const {
      return load<Bytes16>(token + 16 * (4 * (first + j) + Lanes::quarter()));
    }

    DEVICE float factor(const char* token, int r) const {
      return HasFactors ? scales[r] * load<float>(token + kStagedFactorOffset) : scales[r];
    }
  };

  DEVICE void add_on_matrix(const Group& group, const StagedStep& x) {
    using Tile = MatrixTile<G>;
    typename Tile::Acc products{};
    UNROLL
    for (int j = 0; j < kVectors; ++j) {
      typename Tile::Operand rows;
      typename Tile::Operand columns{};
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        rows.vector[r][0] = group.w[j][r];
      }
      columns.vector[0][0] = group.x_of(x.tokens[Lanes::row() % kHyperTokens], j);
      Tile::template multiply_add<T, kHyperTokens>(products, rows, columns);
    }
    unrolled<kColumns, kRows>([&](int c, int r) INLINE_LAMBDA {
      const float factor = group.factor(x.tokens[Tile::col(c) % kHyperTokens], r);
      sums_[c][r] = fused_multiply_add(products.at[r][c], factor, sums_[c][r]);
    });
  }

  DEVICE void add_on_dot2(const Group& group, const StagedStep& x, uint32_t tokens) {
    UNROLL
    for (uint32_t t = 0; t < kHyperTokens; ++t) {
      if (t == 0 || t < tokens) {
        float products[1][kRows] = {};
        UNROLL
        for (int j = 0; j < kVectors; ++j) {
          add_products<T>(products, group.w[j], {group.x_of(x.tokens[t], j)});
        }
        UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums_[t][r] = fused_multiply_add(products[0][r], group.factor(x.tokens[t], r), sums_[t][r]);
          anchor(sums_[t][r]);
        }
        scheduling_barrier();  // Decoding the next group, or reading the next token, ahead of time would spill.
      }
    }
  }

  float sums_[kColumns][kRows] = {};
};

// In an epilogue, so many neighbouring lanes share the terms of one result. Every lane of a wave has a result.
inline constexpr uint32_t kResultLanes = 4;

// Calls f(the token of the tile, the row, the lane's part) for each of a workgroup's results.
template <class F>
DEVICE void for_each_result(uint32_t tokens, uint32_t threads, F f) {
  NO_UNROLL
  for (uint32_t index = thread_index(); index < tokens * kTileRows * kResultLanes; index += threads) {
    f(index / (kTileRows * kResultLanes), index / kResultLanes % kTileRows, index % kResultLanes);
  }
}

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
