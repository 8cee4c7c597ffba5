// A connection's second launch. It adds the shares that down.h left, applies SiLU, multiplies by `up`, and mixes the
// normed streams by the sigmoids of those products. A workgroup has 16 columns of the result.
//
//                                      k ->  | step 0 | step 1 | ...
//   the columns' row tile in stream 0        | wave 0 | wave 1 |
//   the same in stream 1 ...
//
// One more workgroup adds the shares of the injection's logits.
#pragma once

#include "hyper/mix.h"
#include "hyper/step_product.h"
#include "hyper/streams.h"
#include "platform/launch.h"
#include "platform/wave_sync.h"

namespace vllm_rocm {

// Four columns of one token's shares, which become the second product's X.
class SharedQuad {
  using Quad = Elements<float, 4>;
  static constexpr uint32_t kStepQuads = kStepColumns / 4;
  static constexpr uint32_t kHeld = 4;  // The shares of so many streams are loaded at once.

 public:
  static DEVICE uint32_t count(const UpArgs& args, const HyperTile& tile) {
    return tile.tokens * args.steps.value * kStepQuads;
  }

  SharedQuad() = default;
  DEVICE SharedQuad(const UpArgs& args, const HyperTile& tile, uint32_t index)
      : t_(args.steps.divide(index / kStepQuads)), quad_(index - t_ * args.steps.value * kStepQuads) {
    const StreamShares& shares = args.shares;
    first_ = (tile.first_token + t_) * shares.streams * shares.columns + 4 * min_of(quad_, 2 * args.up.vectors - 1);
    UNROLL
    for (uint32_t stream = 0; stream < kHeld; ++stream) {
      held_[stream] = read(shares, min_of(stream, shares.streams - 1));
    }
  }

  // Past the end of k, X is zero.
  template <class T, class Weights>
  DEVICE void stage(const UpArgs& args, StagedStep* steps) const {
    float sums[] = {held_[0][0], held_[0][1], held_[0][2], held_[0][3]};
    unrolled<kHeld - 1, 4>([&](uint32_t before, int i) INLINE_LAMBDA {
      sums[i] += before + 1 < args.shares.streams ? held_[before + 1][i] : 0.0f;
    });
    NO_UNROLL
    for (uint32_t stream = kHeld; stream < args.shares.streams; ++stream) {
      const Quad share = read(args.shares, stream);
      UNROLL
      for (int i = 0; i < 4; ++i) {
        sums[i] += share[i];
      }
    }
    const auto pair = [&](int i) INLINE_LAMBDA {
      const uint32_t both =
          narrow_pair<T>(silu_of_mean(sums[i], args.inverse_streams), silu_of_mean(sums[i + 1], args.inverse_streams));
      return quad_ < 2 * args.up.vectors ? both : 0;
    };
    const uint32_t offset = 16 * Weights::place_of(quad_ % kStepQuads / 2) + quad_ % 2 * 8;
    store(steps[quad_ / kStepQuads].tokens[t_] + offset, Words<2>{{pair(0), pair(2)}});
  }

 private:
  DEVICE Quad read(const StreamShares& shares, uint32_t stream) const {
    return Quad::read(reinterpret_cast<const char*>(shares.sums), first_ + stream * shares.columns);
  }

  uint32_t t_;
  uint32_t quad_;
  uint32_t first_;
  Quad held_[kHeld];
};

// Half of the workgroup's columns, in one stream of one token. Threads past the last stream repeat it.
template <class T>
class MixedVector {
  static constexpr uint32_t kStreamThreads = 2 * kHyperTokens;

 public:
  DEVICE MixedVector(const UpArgs& args, const HyperTile& tile) {
    const uint32_t own = min_of(stream(), args.shares.streams - 1);
    const uint32_t share = tile.token(t()) * args.shares.streams + own;
    const uint32_t vector = 2 * tile.index + thread_index() % 2;
    x_ = Elements<T, 8>::read(args.injected, share * args.width + 8 * vector);
    weight_ = read_norm_weight<T>(args.norm, own, vector);
    rstd_ = args.shares.rstds[share];
  }

  DEVICE void put(const UpArgs& args, NormedColumns* streams) const {
    if (stream() < args.shares.streams) {
      const auto value = [&](int i) INLINE_LAMBDA { return normed(args.norm, x_[i], rstd_, weight_[i]); };
      Elements<float, 8>::from(value).write(reinterpret_cast<char*>(streams[stream()].at[t()]), thread_index() % 2 * 8);
    }
  }

 private:
  static DEVICE uint32_t stream() { return thread_index() / kStreamThreads; }
  static DEVICE uint32_t t() { return thread_index() % kStreamThreads / 2; }

  Elements<T, 8> x_;
  Elements<T, 8> weight_;
  float rstd_;
};

template <class Format, class T, int Span>
struct HyperUp {
  using Args = UpArgs;
  static constexpr int kMaxThreads = kMaxBlockThreads;
  static constexpr int kResidentThreads = 768;  // Two workgroups of the usual twelve waves.
  static constexpr bool kUsesMatrix = true;
  static constexpr bool kSpendsRegisters = true;

  template <class AnyGpu>
  static DEVICE void run(const Args& args, Block block) {
    using G = StepGpu<AnyGpu>;
    using Weights = StepWeights<G, Format, Span>;
    const HyperTile tile(args.shares, block);
    if (tile.index * kTileRows == args.width) {
      write_logits(args, tile);
      return;
    }
    const uint32_t wave = agreed(wave_index<G>());
    const uint32_t stream = args.steps.divide(wave);
    const uint32_t step = wave - stream * args.steps.value;
    StagedStep* const staged = lds<StagedStep>();
    NormedColumns* const columns = reinterpret_cast<NormedColumns*>(staged + args.steps.value);
    HyperSums* const all_sums = reinterpret_cast<HyperSums*>(columns + args.shares.streams);

    const uint32_t quads = SharedQuad::count(args, tile);
    const bool has_quad = static_cast<uint32_t>(thread_index()) < quads;
    SharedQuad first;
    if (has_quad) {
      first = SharedQuad(args, tile, thread_index());  // Loads return in order, and this is needed first.
    }
    const MixedVector<T> mixed(args, tile);
    Weights weights;
    weights.read(args.up, stream * args.width + tile.index * kTileRows, step);
    keep_loads_above();
    scheduling_barrier();
    if (has_quad) {
      first.stage<T, Weights>(args, staged);
    }
    mixed.put(args, columns);
    NO_UNROLL
    for (uint32_t index = thread_index() + args.threads; index < quads; index += args.threads) {
      SharedQuad(args, tile, index).stage<T, Weights>(args, staged);
    }
    block_barrier();

    StepSums<G, T, Weights, false> sums;
    sums.add(weights, args.up, staged[step], tile.tokens);
    sums.put(all_sums[wave], tile.tokens);
    block_barrier();
    mix<G>(reread_arguments(args), tile, columns, all_sums);
  }

 private:
  template <class G>
  static DEVICE void mix(const Args& args, const HyperTile& tile, const NormedColumns* columns, const HyperSums* sums) {
    constexpr uint32_t kStepsTogether = 4;
    const uint32_t steps = args.steps.value;
    for_each_result(tile.tokens, args.threads, [&](uint32_t t, uint32_t column, uint32_t part) INLINE_LAMBDA {
      float mean = 0.0f;
      NO_UNROLL
      for (uint32_t stream = part; stream < args.shares.streams; stream += kResultLanes) {
        float gate = 0.0f;
        NO_UNROLL
        for (uint32_t first = 0; first < steps; first += kStepsTogether) {
          UNROLL
          for (uint32_t i = 0; i < kStepsTogether; ++i) {
            gate += first + i < steps ? sums[stream * steps + first + i].products[t][column] : 0.0f;
          }
        }
        mean += times_sigmoid(columns[stream].at[t][column] * args.inverse_streams, gate);
      }
      mean = sum_over_lanes<G, kResultLanes>(mean);
      if (part == 0) {
        store(args.mixed + 2 * ((tile.first_token + t) * args.width + tile.index * kTileRows + column),
              narrow<T>(mean));
      }
    });
  }

  // The injection's rows are the shares' last tile.
  static DEVICE void write_logits(const Args& args, const HyperTile& tile) {
    const StreamShares& shares = args.shares;
    const uint32_t token = tile.first_token + thread_index() % kHyperTokens;
    const uint32_t row = thread_index() / kHyperTokens;
    if (token < shares.tokens && row < shares.streams) {
      float sum = 0.0f;
      for (uint32_t stream = 0; stream < shares.streams; ++stream) {
        sum += shares.sums[(token * shares.streams + stream + 1) * shares.columns - kTileRows + row];
      }
      store(args.logits + 2 * (token * shares.streams + row), narrow<T>(sum));
    }
  }
};

}  // namespace vllm_rocm
