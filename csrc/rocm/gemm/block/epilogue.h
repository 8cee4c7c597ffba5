// Adds the waves' sums of the block GEMM in a fixed order, applies the norm's rstd, the bias, the gate and the
// residual, and rounds once.
#pragma once

#include "gemm/block/scheduler.h"
#include "gemm/block/split_norm.h"
#include "moe/experts.h"

namespace vllm_rocm {

// Each wave's sums take the place of its staged X. A token's sum of squares follows its rows.
template <class G, class Config>
class WaveSums {
  static constexpr GemmTile kTile = Config::kTile;
  static constexpr int kParts = block_sum_parts(kTile, G::kSimd);

 public:
  static constexpr int kWaveFloats = block_lds_per_wave(kTile, G::kSimd) / 4;
  static constexpr int kPitch = partial_pitch(kTile.rows);
  static constexpr int kSquares = kTile.rows;

  static DEVICE float* of_wave(uint32_t wave) { return lds<float>() + wave * kWaveFloats; }

  // One for each token, after the waves' own memory.
  static DEVICE float* norm_factors(uint32_t waves) { return of_wave(waves); }

  static DEVICE void put(int part, int token, int place, float sum) {
    of_wave(wave_index<G>())[(part * kTile.tokens + token) * kPitch + place] = sum;
  }

  struct Totals {
    float first;
    float second;
    float squares;
  };

  // The places count from the first token's sums. A barrier must separate this from put().
  static DEVICE Totals totals(uint32_t waves, uint32_t first, uint32_t second, uint32_t squares) {
    Totals totals{};
    const auto add = [&]<int Count>(uint32_t first_wave) INLINE_LAMBDA {
      unrolled<Count, kParts>([&](int later, int part) INLINE_LAMBDA {
        const float* sums = of_wave(first_wave + later) + part * kTile.tokens * kPitch;
        totals.first += sums[first];
        totals.second += sums[second];
        totals.squares += part == 0 ? sums[squares] : 0.0f;
      });
    };
    // The reads of a batch are in flight together.
    uint32_t wave = 0;
    NO_UNROLL
    for (; wave + 4 <= waves; wave += 4) {
      add.template operator()<4>(wave);
    }
    NO_UNROLL
    for (; wave < waves; ++wave) {
      add.template operator()<1>(wave);
    }
    return totals;
  }
};

// A thread has the elements of the workgroup's part of Y whose numbers are its own, plus multiples of the threads.
template <class G, class Config, class Scheduler>
class BlockEpilogue {
  static constexpr int kRows = Config::kTile.rows;
  static constexpr int kRowTiles = kRows / kTileRows;

  using Sums = WaveSums<G, Config>;

 public:
  // All that an element needs besides its sums. Its loads are kept as they came, so that nothing waits for them.
  struct Element {
    int64_t at = -1;  // In Y. Negative if there is no such element.
    uint32_t places;  // Of its sum, or of the gate's and up's, as two halves.
    uint32_t bias = 0;
    uint32_t up_bias = 0;
    uint32_t residual = 0;
    uint32_t next_norm_weight = 0;
  };

  DEVICE BlockEpilogue(const BlockArgs& args, const Scheduler& scheduler) : args_(args), scheduler_(scheduler) {}

  // It can be made while the wave waits for the others.
  DEVICE Element first() const { return element_of(materialize(thread_index())); }

  DEVICE void run(Element element, float divisor) const {
    NO_UNROLL
    for (uint32_t number = thread_index(); number / G::kWave * G::kWave < kRows * tokens();
         number += args_.waves * G::kWave) {
      if (number != static_cast<uint32_t>(thread_index())) {
        element = element_of(number);
      }
      const float y = element.at >= 0 ? store(element, number, divisor) : 0.0f;
      if (Config::kSplitsNorms && args_.has_next_norm) {
        prepare_norm<G, 1>(args_.next_norm, element.at, {y}, {element.next_norm_weight});
      }
    }
  }

 private:
  DEVICE uint32_t tokens() const { return scheduler_.tokens(); }

  DEVICE Element element_of(uint32_t number) const {
    Element element{};
    const uint32_t token = number / kRows;
    if (token >= tokens()) {
      return element;
    }
    const EpilogueArgs& out = args_.out;
    const auto [part, first_row] = scheduler_.part(args_);
    const uint32_t step_log2 = args_.gating == Gating::kInterleaved;
    const uint32_t index = number % kRows << step_log2;
    const uint32_t row = first_row + index;
    if (index >= args_.block_rows || row >= static_cast<uint32_t>(part.rows)) {
      return element;
    }
    const RowRange rows = scheduler_.rows(args_);
    const uint32_t first = rows.place_of<kRowTiles>(args_, index, false);
    uint32_t second = args_.gating == Gating::kApart ? rows.place_of<kRowTiles>(args_, index, true) : first | 1;
    if (Config::is_by_team(args_)) {
      second = rows.of_team(true).template place_of<kRowTiles>(args_, index, false) + args_.k_waves * Sums::kWaveFloats;
    }
    element.places = (first | second << 16) + token * Sums::kPitch * 0x10001u;
    const uint32_t y_row = scheduler_.y_row(args_, token);
    element.at = y_row * out.y_stride + (part.first_column + (row >> step_log2));
    if (out.residual) {
      element.residual = out.residual[element.at];
    }
    if (Config::kSplitsNorms && args_.has_next_norm) {
      element.next_norm_weight = args_.next_norm.weight[row];
    }
    if (__builtin_expect(!args_.has_bias, true) || Scheduler::is_by_token(args_) || scheduler_.is_shared()) {
      return element;
    }
    const int64_t bias_row =
        Scheduler::has_experts(args_) ? scheduler_.expert() * out.bias.row_stride : bias_row_offset(out.bias, y_row);
    const int64_t offset = bias_row + bias_column_offset(out.bias, row);
    const uint16_t* bias = part.first_tile ? part.bias : out.bias.data;
    element.bias = bias ? bias[offset] : 0;
    element.up_bias = args_.up_bias ? args_.up_bias[offset] : 0;
    return element;
  }

  // Returns the element as it was rounded.
  DEVICE float store(const Element& element, uint32_t number, float divisor) const {
    const EpilogueArgs& out = args_.out;
    const NormArgs& norm = args_.norm;
    const uint32_t squares = number / kRows * Sums::kPitch + Sums::kSquares;
    const uint32_t waves = Config::is_by_team(args_) ? args_.k_waves : args_.waves;
    const auto sums = Sums::totals(waves, element.places & 0xffff, element.places >> 16, squares);
    const float rstd = fast_rsqrt(sums.squares * norm.inverse_k + norm.epsilon);
    float factor = Config::kTile.stages_x() && norm.weight ? divisor * kNormHeadroom * rstd : divisor;
    if (Config::kSplitsNorms && args_.has_squares) {
      factor *= Sums::norm_factors(args_.waves)[number / kRows];
    }
    if (Scheduler::has_experts(args_) && out.partials) {
      out.partials[element.at] = sums.first * factor;
      return 0.0f;
    }
    float value = sums.first * factor + widen_half(element.bias, out.dtype);
    if (args_.gating != Gating::kNone) {
      value = gated(out.activation, value, sums.second * factor + widen_half(element.up_bias, out.dtype));
    } else if (Scheduler::is_by_token(args_) && (args_.has_bias || args_.experts.shared.y)) {
      const uint32_t token = scheduler_.y_row(args_, 0);
      const uint32_t row = element.at - token * out.y_stride;
      value += weighted_biases(token, row) + shared_result(out, args_.experts.shared, token, row);
    }
    const uint16_t y = narrow_half(value + widen_half(element.residual, out.dtype), out.dtype);
    out.y[element.at] = y;
    return widen_half(y, out.dtype);
  }

  DEVICE float weighted_biases(uint32_t token, uint32_t row) const {
    const Pairs& pairs = args_.experts.pairs;
    float sum = 0.0f;
    for (uint32_t choice = 0; args_.out.bias.data && choice < pairs.top_k; ++choice) {
      const uint32_t pair = token * pairs.top_k + choice;
      const uint32_t expert = expert_of(pairs, pair);
      const float term = weight_of(pairs, pair) * expert_bias(args_.out, expert == kNoExpert ? 0 : expert, row);
      sum += expert == kNoExpert ? 0.0f : term;
    }
    return sum;
  }

  const BlockArgs& args_;
  const Scheduler& scheduler_;
};

}  // namespace vllm_rocm
