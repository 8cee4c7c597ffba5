// An iteration of the block GEMM on the matrix unit, for every quantized format and for groups of 32 or more.
//
// The codes become exact 16-bit floats. A matrix instruction sums one chunk, so the instructions under one scale are
// summed by themselves, and the scale multiplies that sum in fp32.
//
// With one token, each chunk of a step is summed in a column of its own, where the other chunks' X is zero. Each lane
// group then scales other chunks, so small groups cost hardly more than large ones.
#pragma once

#include "gemm/block/scheduler.h"
#include "gemm/block/sums.h"
#include "gemm/block/x_direct.h"
#include "gemm/block/x_staged.h"
#include "gemm/formats/row_major.h"

namespace vllm_rocm {

// T is the dtype of X, or void for a tile that stages it.
template <class G, class Format, class Config, class T>
class BlockMatrixLoop {
  using Tile = MatrixTile<G>;
  using Acc = typename Tile::Acc;
  static constexpr int kTokens = Config::kTile.tokens;
  static constexpr int kRowTiles = Config::kTile.rows / kTileRows;
  static constexpr int kSpan = Config::kTile.span;
  using Sums = MatrixSums<G, Config>;
  static constexpr int kTokenTiles = Sums::kTokenTiles;
  static constexpr bool kIsByColumn = has_a_column_for_each_chunk(Config::kTile);
  static constexpr int kOwnChunks = 4 / Tile::kGroups;  // Of a step, whose sums this lane then holds.
  using Step = Fetched<Format, 4, Tile::kGroups, kSpan>;

 public:
  static constexpr int kDepth = pipeline_depth(Config::kTile, G::kSimd);
  using X = std::conditional_t<std::is_void_v<T>, XStaged<G, kTokens, typename Step::Codes>,
                               XDirect<G, T, kTokens, kDepth, typename Step::Codes>>;

  Sums sums;

  // Points the lane at its rows of W, before the first fetch.
  DEVICE void aim(const BlockArgs& args, const RowRange& range, const X& x) {
    if constexpr (kIsByColumn) {
      x.put_zeros();
    }
    for_each_row([&](int i, int r) INLINE_LAMBDA {
      rows_[i][r] = {range.tile<kRowTiles>(args, i), {static_cast<uint32_t>(Tile::row(0)), 8u * r}};
    });
  }

  // Past the last step a wave repeats it, and X is zero.
  DEVICE void fetch(const BlockArgs& args, uint32_t iteration, bool is_tail) {
    UNROLL
    for (uint32_t d = 0; d < kDepth; ++d) {
      const uint32_t step = min_of(iteration * kDepth + d, (args.vectors - 1) / kStepVectors);
      const Chunks chunks = is_tail ? Chunks{4 * step} : Chunks{4 * kDepth * iteration, d, false};
      for_each_row([&](int i, int r) INLINE_LAMBDA { steps_[d][i][r].codes.read(rows_[i][r], chunks, Tile::group()); });
      for_each_row([&](int i, int r) INLINE_LAMBDA { steps_[d][i][r].groups.read(rows_[i][r], args.groups, chunks); });
      if constexpr (kIsByColumn) {
        const Chunks own{chunks.first + kOwnChunks * Tile::group(), chunks.steps_later, chunks.may_overhang};
        for_each_row([&](int i, int r) INLINE_LAMBDA { own_groups_[d][i][r].read(rows_[i][r], args.groups, own); });
      }
    }
  }

  DEVICE void multiply(const GroupTables& tables, const X& x, bool is_tail) {
    UNROLL
    for (int d = 0; d < kDepth; ++d) {
      for_each_row([&](int i, int r) INLINE_LAMBDA { steps_[d][i][r].codes.template arrive<Tile>(); });
      if constexpr (kIsByColumn) {
        add_by_column(tables, x, d);
      } else {
        UNROLL
        for (int first = 0; first < 4; first += kSpan / kChunkColumns) {
          add_group(tables, x, d, first, is_tail);
        }
      }
    }
  }

 private:
  using Value = typename X::Value;

  template <class F>
  static DEVICE void for_each_row(F f) {
    unrolled<kRowTiles, Tile::kRows>(f);
  }

  using Decoders = typename Format::Decoder[kRowTiles][Tile::kRows];
  using Products = Acc[kRowTiles][kTokenTiles];

  DEVICE void find_decoders(Decoders& decoders, const GroupTables& tables, int d, int chunk) const {
    for_each_row([&](int i, int r)
                     INLINE_LAMBDA { decoders[i][r] = steps_[d][i][r].decoder(rows_[i][r], tables, chunk); });
  }

  // Chunk j of step d. tokens_of(t) is its operand for the tokens from 16 t.
  template <class TokensOf>
  DEVICE void add_chunk(Products& products, const Decoders& decoders, int d, int j, TokensOf tokens_of) const {
    typename Tile::Operand w[kRowTiles];
    for_each_row([&](int i, int r) INLINE_LAMBDA {
      UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        w[i].vector[r][v] = decoders[i][r].template vector<Value>(steps_[d][i][r].codes.at(j, v));
      }
    });
    UNROLL
    for (int t = 0; t < kTokenTiles; ++t) {
      const auto tokens = tokens_of(t);
      UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        Tile::template multiply_add<Value, Sums::kTileTokens>(products[i][t], w[i], tokens);
      }
    }
  }

  DEVICE void add_group(const GroupTables& tables, const X& x, int d, int first_chunk, bool is_tail) {
    Decoders decoders;
    find_decoders(decoders, tables, d, first_chunk);
    Products products = {};
    if constexpr (!X::kIsStaged && kSpan == kStepColumns) {
      for_each_row([&](int i, int r) INLINE_LAMBDA { products[i][0].at[r][0] = zero_after(decoders[i][r].scale); });
    }
    UNROLL
    for (int j = first_chunk; j < first_chunk + kSpan / kChunkColumns; ++j) {
      add_chunk(products, decoders, d, j, [&](int t) INLINE_LAMBDA { return x.operand(d, j, t, is_tail); });
    }
    unrolled<kTokenTiles, Sums::kLaneColumns>([&](int t, int c) INLINE_LAMBDA {
      const float factor = x.factor(d, Tile::col(c));
      for_each_row([&](int i, int r) INLINE_LAMBDA {
        add_scaled(sums.at[i][t].at[r][c], products[i][t].at[r][c], factor * decoders[i][r].scale);
      });
    });
  }

  DEVICE void add_by_column(const GroupTables& tables, const X& x, int d) {
    Products products = {};
    UNROLL
    for (int j = 0; j < 4; ++j) {
      Decoders decoders;
      find_decoders(decoders, tables, d, j);
      const bool is_zeros = Tile::row(0) != Tile::col_of(j / kOwnChunks, j % kOwnChunks);
      add_chunk(products, decoders, d, j, [&](int) INLINE_LAMBDA { return x.operand(d, j, 0, false, is_zeros); });
    }
    const float factor = x.factor(d, 0);
    UNROLL
    for (int c = 0; c < kOwnChunks; ++c) {
      for_each_row([&](int i, int r) INLINE_LAMBDA {
        const float scale = Format::decoder(own_groups_[d][i][r].at(rows_[i][r], tables, 4 * c), tables).scale;
        add_scaled(sums.at[i][0].at[r][0], products[i][0].at[r][c], factor * scale);
      });
    }
  }

  RowOf<Format> rows_[kRowTiles][Tile::kRows];
  Step steps_[kDepth][kRowTiles][Tile::kRows];
  typename RowOf<Format>::template Groups<kOwnChunks, kSpan> own_groups_[kDepth][kRowTiles][Tile::kRows];
};

}  // namespace vllm_rocm
