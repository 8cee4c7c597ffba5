// The main loop on the matrix tile. W and X go from memory straight into operands, with no trip through LDS.
//
//                  k ->  | iteration 0: wave 0 | iteration 1: wave 1 | ...        an iteration is Depth steps
//   one step of one row  | lane group 0 | group 1 | group 2 | group 3 |           one load each
//
// A matrix instruction sums over all the lane groups, and a scale can only multiply what it has summed. So a format
// with groups has three variants, which differ in their K tile, the length of k under one scale:
//
//   kMatrix     The K tile is the whole step. Small groups therefore get narrow loads.
//   kColumns    The K tile is a lane's load, so groups of 32 keep their 16-byte loads. Each lane group has columns of
//               its own, in which X is zero except for that lane group's k. It takes up to 4 tokens.
//   kExchange   The K tile is a lane's load too. The four lane groups exchange words, so that each load is spread over
//               all of them and fills one matrix tile.
#pragma once

#include "gemm/launch.h"
#include "gemm/skinny/pipeline.h"
#include "platform/mma.h"
#include "platform/packed.h"

namespace vllm_rocm {

template <class G, class Format, class Config, class Prologue>
class MatrixLoop {
  using T = typename Format::Value;
  using Decoder = typename Format::Decoder;
  using Tile = MatrixTile<G>;
  using Operand = typename Tile::Operand;
  using Acc = typename Tile::Acc;

  static constexpr bool kHasGroups = Format::kTraits.has_groups;
  static constexpr bool kOwnColumns = Config::kLoop == MainLoop::kColumns;
  static constexpr bool kExchanges = Config::kLoop == MainLoop::kExchange;

  static constexpr int kTokens = Config::kTokens;
  static constexpr int kRowTiles = Config::kRows / 16;
  static constexpr int kTokenTiles = (kTokens + 15) / 16;
  // These three describe the last token tile, which may not be full.
  static constexpr int kColumns = kOwnColumns ? 4 * kTokens : kTokens - 16 * (kTokenTiles - 1);
  static constexpr int kXRows = Tile::template kLiveRows<kColumns>;  // In one lane.
  static constexpr int kLaneColumns = kOwnColumns ? kTokens : Tile::template kLiveCols<kColumns>;

  // In one step, a lane makes kLoads loads from each of its rows, and they decode to kOperands operands.
  static constexpr int kDepth = pipeline_depth(Config::kTile, G::kSimd);
  static constexpr int kVectors = Format::kVectorsPerLoad;
  static constexpr int kLoads = max_of(1, Tile::kVectors / kVectors);
  static constexpr int kOperands = kLoads * kVectors / Tile::kVectors;
  static constexpr int kKTiles = kExchanges ? 4 : 1;
  static constexpr int kLoadWords = Format::kLoadWords;
  static constexpr int kStepWords = kLoads * kLoadWords * Tile::kGroups;
  static constexpr int kXBytesPerWord = 16 * kVectors / kLoadWords;
  static_assert(kHasGroups ? kLoads == 1 : kVectors == 1);

  // X takes several times the registers of the packed weights that it meets, so a wide X is loaded only when it is
  // used. So is an X in LDS, which is near.
  static constexpr bool kPrefetchesX = kTokens * kVectors <= 32 && !Prologue::kIsInLds;

  struct Step {
    Words<kLoadWords> w[kRowTiles][Tile::kRows][kLoads];
    typename Format::Group groups[kRowTiles][Tile::kRows];
    Operand x[kOperands][kTokenTiles];
    size_t x_offset;                   // Of this lane's first vector in a row of X, in bytes.
    uint32_t plain_x_offsets[kLoads];  // The same for each load, in a format without groups.
    uint32_t scale_mask;               // Zero past the end of the row.
  };
  using Decoders = Decoder[kRowTiles][Tile::kRows];
  using Accs = Acc[kRowTiles][kTokenTiles];

 public:
  template <class Scheduler>
  DEVICE MatrixLoop(const GemmArgs& args, const Scheduler& scheduler, const Prologue& prologue)
      : tables_(args.groups), row_words_(static_cast<uint32_t>(args.k) / Format::kWeightsPerWord) {
    constexpr bool kPin = Config::kPinsAddresses;
    for_each_row([&](int i, int r) INLINE_LAMBDA {
      w_[i][r] = scheduler.template weight_row<Format>(16 * i + Tile::row(r), kPin, kPin);
    });
    for_each_token([&](int j, int r) INLINE_LAMBDA {
      const int token = kOwnColumns ? Tile::col_slot(Tile::row(r)) : 16 * j + Tile::row(r);
      x_[j][r] = prologue.row(scheduler.token(token), kPin);
    });
    x_mask_ = !kOwnColumns || Tile::col_group(Tile::row(0)) == Tile::group() ? ~0u : 0u;
  }

  template <class Scheduler, class Sums>
  DEVICE void run(const Scheduler& scheduler, const Prologue& prologue, const Sums& team_sums) {
    const auto fetch = [&](int i, int d, bool is_tail) INLINE_LAMBDA {
      const uint32_t first_word = scheduler.k_iteration(i) * (kDepth * kStepWords) + kLoadWords * Tile::group();
      if constexpr (kHasGroups) {
        return fetch_with_groups(first_word, d, is_tail);
      } else {
        return fetch_plain(first_word, d, is_tail);
      }
    };
    pipeline<kDepth>(scheduler.iterations(row_words_, kDepth * kStepWords), prologue, fetch,
                     [&](const Step& step) INLINE_LAMBDA { consume(step); });
    put_sums(team_sums);
  }

 private:
  // Past the end of a row, a lane's weights are zeros.
  DEVICE Step fetch_plain(uint32_t first_word, int d, bool is_tail) const {
    const uint32_t offset = 4 * first_word;
    Step step{};
    UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const int immediate = 4 * (d * kStepWords + load * kLoadWords * Tile::kGroups);
      if (is_tail && offset + immediate >= 4 * row_words_) {
        continue;
      }
      for_each_row([&](int i, int r)
                       INLINE_LAMBDA { step.w[i][r][load] = w_[i][r].template words<false>(offset, immediate); });
      if constexpr (kPrefetchesX) {
        for_each_token([&](int j, int r)
                           INLINE_LAMBDA { step.x[0][j].vector[r][load] = x_[j][r].vector(offset, immediate); });
      } else {
        step.plain_x_offsets[load] = offset + immediate;
      }
    }
    return step;
  }

  // Past the end of a row, a lane rereads the row's start with a scale of zero. A late load of X then needs no branch.
  DEVICE Step fetch_with_groups(uint32_t first_word, int d, bool is_tail) const {
    uint32_t word = first_word + d * kStepWords;
    size_t w_word = size_t{first_word} + d * kStepWords;
    bool is_masked = false;
    if (is_tail && kExchanges) {
      // Every lane reads X for the whole step. So the step moves back into the row, and masks what others have covered.
      const uint32_t step_word = word - kLoadWords * Tile::group();
      word -= step_word - min_of(step_word, row_words_ - kStepWords);
      w_word = word;
      is_masked = word < step_word;
    } else if (is_tail && (kOwnColumns || d > 0)) {
      is_masked = word >= row_words_;
      word = is_masked ? 0 : word;
      w_word = word;
    }
    Step step;
    // After the exchange, lane group g holds word g of each load.
    step.x_offset = kXBytesPerWord * (kExchanges ? w_word - (kLoadWords - 1) * Tile::group() : w_word);
    step.scale_mask = is_masked ? 0 : ~0u;
    for_each_row([&](int i, int r) INLINE_LAMBDA { step.w[i][r][0] = w_[i][r].template words<false>(4 * w_word, 0); });
    for_each_row([&](int i, int r) INLINE_LAMBDA { step.groups[i][r] = w_[i][r].group(tables_, word); });
    if constexpr (kPrefetchesX) {
      UNROLL
      for (int operand = 0; operand < kOperands; ++operand) {
        UNROLL
        for (int j = 0; j < kTokenTiles; ++j) {
          step.x[operand][j] = load_x(step, operand, j);
        }
      }
    }
    return step;
  }

  DEVICE Operand load_x(const Step& step, int operand, int j) const {
    Operand x{};
    UNROLL
    for (int r = 0; r < (is_full(j) ? Tile::kRows : kXRows); ++r) {
      UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        if constexpr (kHasGroups) {
          x.vector[r][v] = x_[j][r].vector(step.x_offset, 16 * (kKTiles * operand * Tile::kVectors + v));
        } else {
          x.vector[r][v] = x_[j][r].vector(step.plain_x_offsets[v], 0);
        }
      }
    }
    return x;
  }

  DEVICE void consume(const Step& step) {
    if constexpr (kHasGroups) {
      const auto decoder_of = [&](int i, int r) INLINE_LAMBDA {
        return w_[i][r].decoder(tables_, step.groups[i][r], step.scale_mask);
      };
      if constexpr (kExchanges) {
        exchange_and_add(step, decoder_of);
      } else {
        add_k_tile(step, decoder_of, 0);
      }
    } else {
      const Decoders decoders = {};
      multiply(sums_, step, decoders, 0, [](int, const Operand&) INLINE_LAMBDA {});
    }
  }

  // Operand g is then the load of lane group g, whose decoder every lane borrows.
  template <class DecoderOf>
  DEVICE void exchange_and_add(const Step& step, DecoderOf decoder_of) {
    Step exchanged = step;
    uint32_t own[kRowTiles][Tile::kRows];
    for_each_row([&](int i, int r) INLINE_LAMBDA {
      exchanged.w[i][r][0] = Tile::transpose_groups(step.w[i][r][0]);
      own[i][r] = decoder_of(i, r).to_word();
    });
    UNROLL
    for (int owner = 0; owner < kKTiles; ++owner) {
      uint32_t borrowed[kRowTiles][Tile::kRows];
      for_each_row([&](int i, int r) INLINE_LAMBDA { borrowed[i][r] = Tile::from_group(own[i][r], owner); });
      add_k_tile(exchanged, [&](int i, int r) INLINE_LAMBDA { return Decoder::from_word(borrowed[i][r]); }, owner);
    }
  }

  template <class DecoderOf>
  DEVICE void add_k_tile(const Step& step, DecoderOf decoder_of, int first_operand) {
    Decoders decoders;
    for_each_row([&](int i, int r) INLINE_LAMBDA { decoders[i][r] = decoder_of(i, r); });
    Accs products = {};
    Acc x_sums[kTokenTiles] = {};
    UNROLL
    for (int operand = first_operand; operand < first_operand + kOperands / kKTiles; ++operand) {
      multiply(products, step, decoders, operand, [&](int j, const Operand& x) INLINE_LAMBDA {
        if constexpr (Format::kNeedsXSum) {
          const Operand ones = Tile::map(x, [](uint32_t) INLINE_LAMBDA { return kOnes<T>; });
          multiply_add(x_sums[j], ones, x, j);
        }
      });
    }
    for_each_row([&](int i, int r) INLINE_LAMBDA {
      // Made again, so that the scale is widened only here and takes no register during the products.
      const Decoder decoder = decoder_of(i, r);
      for_each_column([&](int j, int c) INLINE_LAMBDA {
        sums_[i][j].at[r][c] += decoder.scaled(products[i][j].at[r][c], x_sums[j].at[0][c]);
        anchor(sums_[i][j].at[r][c]);
      });
    });
  }

  // Adds one operand's products to `sums`, and calls also(j, x) with the X of each token tile.
  template <class Also>
  DEVICE void multiply(Accs& sums, const Step& step, const Decoders& decoders, int operand, Also also) const {
    Operand weights[kRowTiles];
    for_each_row([&](int i, int r) INLINE_LAMBDA {
      UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        const int index = operand * Tile::kVectors + v;
        weights[i].vector[r][v] = decoders[i][r].vector(step.w[i][r][index / kVectors], index % kVectors);
      }
    });
    UNROLL
    for (int j = 0; j < kTokenTiles; ++j) {
      const Operand loaded = kPrefetchesX ? step.x[operand][j] : load_x(step, operand, j);
      const Operand x = Tile::map(loaded, [&](uint32_t word) INLINE_LAMBDA { return word & x_mask_; });
      UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        multiply_add(sums[i][j], weights[i], x, j);
      }
      also(j, x);
    }
  }

  static constexpr bool is_full(int j) { return j < kTokenTiles - 1; }

  static DEVICE void multiply_add(Acc& sums, const Operand& weights, const Operand& x, int j) {
    if (is_full(j)) {
      Tile::template multiply_add<T>(sums, weights, x);
    } else {
      Tile::template multiply_add<T, kColumns>(sums, weights, x);
    }
  }

  template <class Sums>
  DEVICE void put_sums(const Sums& team_sums) const {
    for_each_column([&](int j, int c) INLINE_LAMBDA {
      for_each_row([&](int i, int r) INLINE_LAMBDA {
        const int row = 16 * i + Tile::row(r);
        if constexpr (kOwnColumns) {
          const float sum = Tile::row_sum(sums_[i][j].at[r][c]);
          if (Tile::group() == 0) {
            team_sums.put(c, row, sum);
          }
        } else {
          team_sums.put(16 * j + Tile::col(c), row, sums_[i][j].at[r][c]);
        }
      });
    });
  }

  // These call f(tile, index within the lane) for each row of W, row of X or column of Y that this lane holds.
  template <class F>
  static DEVICE void for_each_row(F f) {
    unrolled<kRowTiles, Tile::kRows>(f);
  }
  template <class F>
  static DEVICE void for_each_token(F f) {
    unrolled<kTokenTiles - 1, Tile::kRows>(f);
    unrolled<1, kXRows>([&](int, int r) INLINE_LAMBDA { f(kTokenTiles - 1, r); });
  }
  template <class F>
  static DEVICE void for_each_column(F f) {
    unrolled<kTokenTiles - 1, Tile::kCols>(f);
    unrolled<1, kLaneColumns>([&](int, int c) INLINE_LAMBDA { f(kTokenTiles - 1, c); });
  }

  const GroupTables& tables_;
  const uint32_t row_words_;
  uint32_t x_mask_;
  typename Format::Row w_[kRowTiles][Tile::kRows];
  typename Prologue::Row x_[kTokenTiles][Tile::kRows];
  Accs sums_ = {};
};

}  // namespace vllm_rocm
