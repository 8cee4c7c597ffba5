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
class StreamStep {
  using Vector = Elements<T, 8>;
  using Floats = Elements<float, 8>;
  static constexpr uint32_t kTogether = G::kWave / kStepVectors;

 public:
  static constexpr uint32_t kRounds = kHyperTokens / kTogether;
  static constexpr bool kHasFactors = std::is_same_v<T, f16>;

  // Starts the loads. A step may reach into the neighbouring streams, and X is zero there.
  DEVICE StreamStep(const DownArgs& args, const HyperTile& tile, uint32_t stream, uint32_t step)
      : tile_(tile),
        stream_(stream),
        lane_(materialize<uint32_t>(lane_index<G>())),
        vector_(step * kStepVectors + lane_ % kStepVectors - stream * args.vectors),
        own_tokens_(vector_ < args.vectors ? tile.tokens : 0),
        logit_(args.source, tile.token(lane_ % kHyperTokens), stream) {
    const StreamPlace place(args.source, tile.first_token + token_of(0, lane_), stream, vector_);
    UNROLL
    for (uint32_t round = 0; round < kRounds; ++round) {
      if (token_of(round, lane_) < own_tokens_) {
        fetched_[round].read(args.source, place, round * kTogether);
      }
    }
    weight_ = read_norm_weight<T>(args.norm, stream, min_of(vector_, args.vectors - 1));
  }

  // `place` is that of the lane's vector.
  DEVICE void stage(const DownArgs& args, StagedStep& staged, uint32_t place, float (&squares)[kRounds]) const {
    const float offset = args.norm.offset * (1.0f / kNormHeadroom);
    const Floats factors =
        Floats::from([&](int i) INLINE_LAMBDA { return fused_multiply_add(weight_[i], 1.0f / kNormHeadroom, offset); });
    const float injection = logit_.weight(args.source);
    for_each_round(tile_, lane_, [&](uint32_t round, uint32_t t) INLINE_LAMBDA {
      const Vector x = fetched_[round].injected(from_lane<G>(injection, t));
      if (tile_.index == 0 && t < own_tokens_) {
        const uint32_t share = (tile_.first_token + t) * args.shares.streams + stream_;
        x.write(args.injected, 8 * (share * args.vectors + vector_));
      }
      squares[round] += sum_of_squares(x);
      const auto weighted = [&](int i) INLINE_LAMBDA { return x[i] * factors[i]; };
      if constexpr (kHasFactors) {
        const FittedVector fitted = fit_to_f16<G>(Floats::from(weighted));
        store(staged.tokens[t] + 16 * place, fitted.values);
        store(staged.tokens[t] + kStagedFactorOffset, fitted.factor);
      } else {
        Vector::from(weighted).write(staged.tokens[t], 8 * place);
      }
    });
  }

  static DEVICE void put_squares(const HyperTile& tile, const float (&squares)[kRounds], HyperSums& to) {
    for_each_round(tile, lane_index<G>(), [&](uint32_t round, uint32_t t) INLINE_LAMBDA {
      const float sum = sum_over_lanes<G, kStepVectors>(squares[round]);
      if (lane_index<G>() % kStepVectors == 0) {
        to.squares[t] = sum;
      }
    });
  }

 private:
  // The lane's, within the tile.
  static DEVICE uint32_t token_of(uint32_t round, uint32_t lane) { return round * kTogether + lane / kStepVectors; }

  // The first round has its test too. Without that branch, ptxas would start the weights' loads only after it.
  template <class F>
  static DEVICE void for_each_round(const HyperTile& tile, uint32_t lane, F f) {
    UNROLL
    for (uint32_t round = 0; round < kRounds; ++round) {
      if (round * kTogether < tile.tokens) {
        f(round, token_of(round, lane));
      }
    }
  }

  const HyperTile tile_;
  const uint32_t stream_;
  const uint32_t lane_;  // Made anew for each step, or every round's addresses would hold registers for the whole loop.
  const uint32_t vector_;
  const uint32_t own_tokens_;  // None outside the stream.
  const InjectionLogit<T> logit_;
  StreamVector<T> fetched_[kRounds];
  Vector weight_;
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
    if (std::is_same_v<Format, DenseFormat> || is_inject(args, tile)) {
      multiply<StepGpu<G>, DenseFormat>(args, tile, block.split);
    } else {
      multiply<StepGpu<G>, Format>(args, tile, block.split);
    }
    block_barrier();
    write_shares<G>(reread_arguments(args), tile, block.split);
  }

 private:
  static DEVICE bool is_inject(const Args& args, const HyperTile& tile) {
    return tile.index * kTileRows >= args.down.rows;
  }

  // The workgroup's rows, as a dense weight of their own.
  static DEVICE HyperWeight dense_rows(const Args& args, const HyperTile& tile) {
    const bool injects = !std::is_same_v<Format, DenseFormat> || is_inject(args, tile);
    const uint32_t first = tile.index * kTileRows;
    const MatrixView w{injects ? args.inject.data : args.down.w.data + first * args.down.w.stride,
                       injects ? args.inject.stride : args.down.w.stride};
    return {w, injects ? args.shares.streams : args.down.rows - first, args.down.vectors, {}, {}};
  }

  template <class G, class OwnFormat>
  static DEVICE void multiply(const Args& args, const HyperTile& tile, uint32_t stream) {
    constexpr bool kIsDense = std::is_same_v<OwnFormat, DenseFormat>;
    const uint32_t wave = agreed(wave_index<G>());
    DownLds& own = lds<DownLds>()[wave];
    using X = StreamStep<G, T>;
    using Weights = StepWeights<G, OwnFormat, Span>;
    StepSums<G, T, Weights, X::kHasFactors> sums;
    float squares[X::kRounds] = {};
    const uint32_t first = stream * args.vectors;
    NO_UNROLL
    for (uint32_t step = first / kStepVectors + wave; step * kStepVectors < first + args.vectors; step += args.waves) {
      const Args& fresh = reread_arguments(args);
      const HyperWeight weight = kIsDense ? dense_rows(fresh, tile) : fresh.down;
      const X x(fresh, tile, stream, step);  // Loads return in order, and this is needed first.
      Weights weights;
      weights.read(weight, kIsDense ? 0 : tile.index * kTileRows, step);
      keep_loads_above();
      scheduling_barrier();
      x.stage(fresh, own.staged, weights.place_of(lane_index<G>() % kStepVectors), squares);
      wave_barrier();
      sums.add(weights, weight, own.staged, tile.tokens);
      wave_barrier();
    }
    sums.put(own.sums, tile.tokens);
    X::put_squares(tile, squares, own.sums);
  }

  template <class G>
  static DEVICE void write_shares(const Args& args, const HyperTile& tile, uint32_t stream) {
    for_each_result(tile.tokens, args.waves * G::kWave, [&](uint32_t t, uint32_t row, uint32_t part) INLINE_LAMBDA {
      float sum = 0.0f;
      float squares = 0.0f;
      UNROLL
      for (uint32_t first = 0; first < kMaxThreads / G::kWave; first += kResultLanes) {
        if (first + part < args.waves) {
          sum += lds<DownLds>()[first + part].sums.products[t][row];
          squares += lds<DownLds>()[first + part].sums.squares[t];
        }
      }
      sum = sum_over_lanes<G, kResultLanes>(sum);
      const float rstd = rstd_of(args.norm, sum_over_lanes<G, kResultLanes>(squares));
      const uint32_t share = (tile.first_token + t) * args.shares.streams + stream;
      if (part == 0) {
        args.shares.sums[share * args.shares.columns + tile.index * kTileRows + row] = sum * rstd * kNormHeadroom;
      }
      if (part == 0 && row == 0 && tile.index == 0) {
        args.shares.rstds[share] = rstd;
      }
    });
  }
};

}  // namespace vllm_rocm
