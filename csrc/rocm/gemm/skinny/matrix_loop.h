// The main loop on the matrix tile. W and X go from memory straight into operands, with no trip through LDS.
//
//                  k ->  | iteration 0: wave 0 | iteration 1: wave 1 | ...        an iteration is Depth steps
//   one step of one row  | lane group 0 | group 1 | group 2 | group 3 |           one load each
#pragma once

#include "gemm/launch.h"
#include "gemm/skinny/pipeline.h"
#include "platform/mma.h"
#include "platform/packed.h"

namespace vllm_rocm {

template <class G, class Config, class Prologue>
class MatrixLoop {
  using T = typename Config::Activation;
  using Tile = MatrixTile<G>;
  using Operand = typename Tile::Operand;
  using Acc = typename Tile::Acc;

  static constexpr int kTokens = Config::kTokens;
  static constexpr int kRowTiles = Config::kRows / 16;
  static constexpr int kTokenTiles = (kTokens + 15) / 16;
  // These three describe the last token tile, which may not be full.
  static constexpr int kColumns = kTokens - 16 * (kTokenTiles - 1);
  static constexpr int kXRows = Tile::template kLiveRows<kColumns>;  // In one lane.
  static constexpr int kLaneColumns = Tile::template kLiveCols<kColumns>;

  // In one step, a lane makes the loads of one operand from each of its rows.
  static constexpr int kDepth = pipeline_depth(Config::kTile, G::kSimd);
  static constexpr int kLoads = Tile::kVectors;
  static constexpr int kStepBytes = 16 * kLoads * Tile::kGroups;

  struct Step {
    Operand w[kRowTiles];
    Operand x[kTokenTiles];  // Unless X is in LDS, which is near. It is then read at `x_offsets` when it is used.
    uint32_t x_offsets[kLoads];
  };

 public:
  template <class Scheduler>
  DEVICE MatrixLoop(const GemmArgs& args, const Scheduler& scheduler, const Prologue& prologue)
      : row_bytes_(static_cast<uint32_t>(args.k) * sizeof(T)) {
    constexpr bool kPin = Config::kPinsAddresses;
    for_each_row([&](int i, int r) INLINE_LAMBDA { w_[i][r] = scheduler.weight_row(16 * i + Tile::row(r), kPin); });
    for_each_token([&](int j, int r)
                       INLINE_LAMBDA { x_[j][r] = prologue.row(scheduler.token(16 * j + Tile::row(r)), kPin); });
  }

  template <class Scheduler, class Sums>
  DEVICE void run(const Scheduler& scheduler, const Prologue& prologue, const Sums& team_sums) {
    pipeline<kDepth>(
        scheduler.iterations(row_bytes_, kDepth * kStepBytes), prologue,
        [&](int i, int d, bool is_tail) INLINE_LAMBDA { return fetch(scheduler.k_iteration(i), d, is_tail); },
        [&](const Step& step) INLINE_LAMBDA { consume(step); });
    for_each_column([&](int j, int c) INLINE_LAMBDA {
      for_each_row([&](int i, int r) INLINE_LAMBDA {
        team_sums.put(16 * j + Tile::col(c), 16 * i + Tile::row(r), sums_[i][j].at[r][c]);
      });
    });
  }

 private:
  // Past the end of a row, a lane's weights are zeros.
  DEVICE Step fetch(uint32_t iteration, int d, bool is_tail) const {
    const uint32_t offset = iteration * (kDepth * kStepBytes) + 16 * Tile::group();
    Step step{};
    UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const int immediate = d * kStepBytes + 16 * load * Tile::kGroups;
      if (is_tail && offset + immediate >= row_bytes_) {
        continue;
      }
      for_each_row([&](int i, int r) INLINE_LAMBDA {
        step.w[i].vector[r][load] = w_[i][r].template vector<false>(offset, immediate);
      });
      if constexpr (Prologue::kIsInLds) {
        step.x_offsets[load] = offset + immediate;
      } else {
        for_each_token([&](int j, int r)
                           INLINE_LAMBDA { step.x[j].vector[r][load] = x_[j][r].vector(offset, immediate); });
      }
    }
    return step;
  }

  DEVICE void consume(const Step& step) {
    UNROLL
    for (int j = 0; j < kTokenTiles; ++j) {
      Operand x = step.x[j];
      if constexpr (Prologue::kIsInLds) {
        unrolled<kXRows, kLoads>([&](int r, int v)
                                     INLINE_LAMBDA { x.vector[r][v] = x_[j][r].vector(step.x_offsets[v], 0); });
      }
      UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        multiply_add(sums_[i][j], step.w[i], x, j);
      }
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

  const uint32_t row_bytes_;
  DenseRow w_[kRowTiles][Tile::kRows];
  typename Prologue::Row x_[kTokenTiles][Tile::kRows];
  Acc sums_[kRowTiles][kTokenTiles] = {};
};

}  // namespace vllm_rocm
