// A connection's first launch: the injection of the last branch, the norm by stream, and the products with the rows of
// `down` and of `inject`. Those are too few to fill a card, so k is split by stream, and up.h adds the shares.
//
//             k ->  | stream 0: wave 0, wave 1, ... | stream 1 ...        a wave takes a step at a time
//   row tile 0      | a workgroup                   | a workgroup         these also write the new streams
//   row tile 1 ...
//   inject's rows
//
// No wave waits for another before the epilogue. As in the block GEMM, it stages X times the norm's weight for itself
// and adds up its squares, and rstd multiplies the finished sums.
#pragma once

#include "gemm/block/x_fitted.h"
#include "gemm/kernel_list.h"
#include "hyper/step_product.h"
#include "hyper/streams.h"
#include "platform/launch.h"
#include "platform/wave_sync.h"

namespace vllm_rocm {

// A wave's step of a stream. Sixteen lanes have one token's, so a wave takes its tokens in a few rounds.
template <class G, class T>
class StreamStager {
  using Vector = Elements<T, 8>;
  static constexpr uint32_t kTogether = G::kWave / kStepVectors;
  static constexpr uint32_t kRounds = kHyperTokens / kTogether;

 public:
  static constexpr bool kHasFactors = std::is_same_v<T, f16>;

  DEVICE StreamStager(const HyperTile& tile, uint32_t stream) : tile_(tile), stream_(stream) {}

  // A step may reach into the neighbouring streams. X is zero there.
  DEVICE void fetch(const DownArgs& args, uint32_t step) {
    const uint32_t vector = step * kStepVectors + lane_index<G>() % kStepVectors - stream_ * args.vectors;
    is_inside_ = vector < args.vectors;
    vector_ = is_inside_ ? vector : 0;
    for_each_round([&](uint32_t round, uint32_t t)
                       INLINE_LAMBDA { fetched_[round].read(args.source, tile_.token(t), stream_, vector_); });
    weight_ = read_norm_weight<T>(args.norm, stream_, vector_);
  }

  // `place` is that of the lane's vector.
  DEVICE void stage(const DownArgs& args, StagedStep& staged, uint32_t place) {
    const float offset = args.norm.offset * (1.0f / kNormHeadroom);
    for_each_round([&](uint32_t round, uint32_t t) INLINE_LAMBDA {
      const Vector x{{zeros_unless(is_inside_, fetched_[round].injected(args.source).vectors[0])}};
      if (tile_.index == 0 && is_inside_ && t < tile_.tokens) {
        x.write(args.injected,
                8 * (((tile_.first_token + t) * args.shares.streams + stream_) * args.vectors + vector_));
      }
      squares_[round] += sum_of_squares(x);
      const auto weighted = [&](int i) INLINE_LAMBDA {
        return x[i] * fused_multiply_add(weight_[i], 1.0f / kNormHeadroom, offset);
      };
      if constexpr (kHasFactors) {
        const FittedVector fitted = fit_to_f16<G>(Elements<float, 8>::from(weighted));
        store(staged.tokens[t] + 16 * place, fitted.values);
        store(staged.tokens[t] + kStagedFactorOffset, fitted.factor);
      } else {
        Vector::from(weighted).write(staged.tokens[t], 8 * place);
      }
    });
  }

  DEVICE void put_squares(HyperSums& to) const {
    for_each_round([&](uint32_t round, uint32_t t) INLINE_LAMBDA {
      const float sum = sum_over_lanes<G, kStepVectors>(squares_[round]);
      if (lane_index<G>() % kStepVectors == 0) {
        to.squares[t] = sum;
      }
    });
  }

 private:
  // Calls f(round, the lane's token of the tile).
  template <class F>
  DEVICE void for_each_round(F f) const {
    UNROLL
    for (uint32_t round = 0; round < kRounds; ++round) {
      if (round == 0 || round * kTogether < tile_.tokens) {
        f(round, round * kTogether + lane_index<G>() / kStepVectors);
      }
    }
  }

  const HyperTile tile_;
  const uint32_t stream_;
  uint32_t vector_;
  bool is_inside_;
  StreamVector<T> fetched_[kRounds];
  Vector weight_;
  float squares_[kRounds] = {};
};

template <class Format, class T, int Span>
struct HyperDown {
  using Args = DownArgs;
  static constexpr int kMaxThreads = kMaxDownThreads;
  static constexpr bool kUsesMatrix = true;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const HyperTile tile(args.shares, block);
    const uint32_t first_row = tile.index * kTileRows;
    const HyperWeight inject{args.inject, args.shares.streams, args.down.vectors, {}, {}};
    const bool is_inject = first_row >= args.down.rows;
    if constexpr (std::is_same_v<Format, DenseFormat>) {
      const MatrixView w{is_inject ? inject.w.data : args.down.w.data,
                         is_inject ? inject.w.stride : args.down.w.stride};
      const HyperWeight own{w, is_inject ? inject.rows : args.down.rows, inject.vectors, {}, {}};
      multiply<StepGpu<G>, DenseFormat>(args, tile, block.split, own, is_inject ? 0 : first_row);
    } else if (is_inject) {
      multiply<StepGpu<G>, DenseFormat>(args, tile, block.split, inject, 0);
    } else {
      multiply<StepGpu<G>, Format>(args, tile, block.split, args.down, first_row);
    }
    block_barrier();
    write_shares<G>(reread_arguments(args), tile, block.split);
  }

 private:
  template <class G, class OwnFormat>
  static DEVICE void multiply(const Args& args, const HyperTile& tile, uint32_t stream, const HyperWeight& weight,
                              uint32_t first_row) {
    const uint32_t wave = agreed(wave_index<G>());
    DownLds& own = lds<DownLds>()[wave];
    StreamStager<G, T> x(tile, stream);
    StepSums<G, T> sums;
    const uint32_t first = stream * args.vectors;
    NO_UNROLL
    for (uint32_t step = first / kStepVectors + wave; step * kStepVectors < first + args.vectors; step += args.waves) {
      StepWeights<G, OwnFormat, Span> weights;
      x.fetch(args, step);  // Loads return in order, and this is needed first.
      weights.read(weight, first_row, step);
      keep_loads_above();
      scheduling_barrier();
      x.stage(args, own.staged, weights.place_of(lane_index<G>() % kStepVectors));
      wave_barrier();
      sums.template add<StreamStager<G, T>::kHasFactors>(weights, weight, own.staged, tile.tokens);
      wave_barrier();
    }
    sums.put(own.sums);
    x.put_squares(own.sums);
  }

  template <class G>
  static DEVICE void write_shares(const Args& args, const HyperTile& tile, uint32_t stream) {
    NO_UNROLL
    for (uint32_t index = thread_index(); index < tile.tokens * kTileRows; index += args.waves * G::kWave) {
      const uint32_t t = index / kTileRows;
      const uint32_t row = index % kTileRows;
      float sum = 0.0f;
      float squares = 0.0f;
      for (uint32_t wave = 0; wave < args.waves; ++wave) {
        sum += lds<DownLds>()[wave].sums.products[t][row];
        squares += lds<DownLds>()[wave].sums.squares[t];
      }
      const float rstd = rstd_of(args.norm, squares);
      const uint32_t share = (tile.first_token + t) * args.shares.streams + stream;
      args.shares.sums[share * args.shares.columns + tile.index * kTileRows + row] = sum * rstd * kNormHeadroom;
      if (tile.index == 0 && row == 0) {
        args.shares.rstds[share] = rstd;
      }
    }
  }
};

}  // namespace vllm_rocm
