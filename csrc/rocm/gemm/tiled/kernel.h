// The GEMM for more than 32 tokens, where arithmetic costs more than reading W.
//
//                    k ->  | stage 0 | stage 1 | ...            under split-K, a workgroup has a range of stages
//   Tokens of X            |   LDS   |                          shared by all the waves
//   Rows of W, wave 0      | load 0 | load 1 | ...              from memory into registers, one stage ahead
//   Rows of W, wave 1      | ...
//
// No two waves share a weight, so each is decoded, scaled and rounded once for all the tile's tokens. The sums then
// need no scale, and a group may be as small as a chunk.
#pragma once

#include "gemm/tiled/epilogue.h"
#include "gemm/tiled/products.h"
#include "gemm/tiled/scheduler.h"
#include "gemm/tiled/weights.h"
#include "gemm/tiled/x_stages.h"
#include "gemm/two_level/stage.h"
#include "platform/launch.h"

namespace vllm_rocm {

template <class G, class T, class Format, class Config>
class TiledLoop {
  static constexpr TiledLayout kLayout = tiled_layout(Config::kTile, G::kSimd);
  static constexpr int kTokens = Config::kTile.tokens;
  static constexpr int kRows = Config::kTile.rows;
  static constexpr bool kIsTwoLevel = Format::kTraits.is_two_level;

 public:
  using Products = std::conditional_t<Config::kUsesMatrix, MatrixProducts<G, T, kTokens, kRows, kLayout.pitch>,
                                      DotProducts<G, T, kTokens, kRows, kLayout.pitch, Format::kTraits == kDense>>;

  using OneLevelStage = QuantizedStage<Format, kLayout.stage_k / kChunkColumns, Products::kGroups, Config::kTile.span>;
  using Stage = std::conditional_t<Format::kTraits == kDense, DenseStage<Products::kGroups>,
                                   std::conditional_t<kIsTwoLevel, TwoLevelStage, OneLevelStage>>;

  static constexpr bool kCanGate = kRows >= 2 * kTileRows;

  static DEVICE int row(int i) { return wave_index<G>() * kRows + Products::row(i); }

  template <class Scheduler>
  DEVICE TiledLoop(const GemmArgs& args, const Scheduler& scheduler)
      : tables_(args.groups), vectors_(static_cast<uint32_t>(args.k) / kVectorColumns), x_(args) {
    UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      w_[i] = scheduler.template weight_row<Stage>(row(i), kCanGate && 2 * i >= kLaneRows);
    }
  }

  template <class Scheduler>
  DEVICE void run(const Scheduler& scheduler, Products& products) {
    const uint32_t stages = (vectors_ + kStageVectors - 1) / kStageVectors;
    const uint32_t end = scheduler.first_stage(scheduler.split() + 1, stages);
    uint32_t stage = scheduler.first_stage(scheduler.split(), stages);
    x_.begin(scheduler, stage, true);
    Load loads[kLoads];
    UNROLL
    for (int l = 0; l < kLoads; ++l) {
      if constexpr (!kIsTwoLevel) {
        loads[l] = fetch(stage, l);
      } else if constexpr (kHasRoomForTwo) {
        advance<Stage::kRead>(loads[l], stage, l);
      }
    }
    NO_UNROLL
    for (; stage < end; ++stage) {
      const char* x = x_.finish();
      // The last stage fetches itself again. A branch around the loads would make each wait cover the newest of them.
      const uint32_t next = min_of(stage + 1, end - 1);
      x_.begin(scheduler, next, next != stage);
      if constexpr (kIsTwoLevel) {
        multiply_two_level(products, loads, x, kHasRoomForTwo ? next : stage, scheduler.tokens());
      } else {
        UNROLL
        for (int first = 0; first < kLoads; first += kLoadsAtOnce) {
          Load now[kLoadsAtOnce];
          UNROLL
          for (int l = 0; l < kLoadsAtOnce; ++l) {
            now[l] = without_overhang(loads[first + l], stage, first + l);
          }
          multiply(products, now, x, first * kLoadVectors, scheduler.tokens(), [&]() INLINE_LAMBDA {
            UNROLL
            for (int l = first; l < first + kLoadsAtOnce; ++l) {
              loads[l] = fetch(next, l);
            }
          });
        }
      }
    }
    wait_for_copies<G, 0>();
  }

 private:
  static constexpr int kLaneRows = Products::kLaneRows;
  static constexpr int kLoadVectors = Stage::kVectors;
  static constexpr int kStageVectors = kLayout.stage_k / kVectorColumns;
  static constexpr int kLoads = kStageVectors / (kLoadVectors * Products::kGroups);  // Of each row, in a stage.
  static constexpr int kLoadsAtOnce = max_of(1, Products::kVectors / kLoadVectors);  // That make whole operands.

  struct Load {
    typename Stage::Load rows[kLaneRows];
  };

  struct Arrived {
    TwoLevelStage::Arrived rows[kLaneRows];
  };

  // A lane that shares its rows with no other has no registers for two stages of wide codes.
  static constexpr bool kHasRoomForTwo = Products::kGroups > 1 || Format::kTraits.weight_bits <= 4;
  static constexpr bool kRefillsFirst = kWaitsCountLoads && kHasRoomForTwo;

  static DEVICE uint32_t first_vector_of(uint32_t stage, int l) {
    return stage * kStageVectors + l * Products::kGroups * kLoadVectors;
  }

  DEVICE Load fetch(uint32_t stage, int l) const {
    Load load;
    UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      load.rows[i].read(w_[i], tables_, first_vector_of(stage, l), Products::group(), vectors_);
    }
    return load;
  }

  DEVICE Load without_overhang(Load load, uint32_t stage, int l) const {
    UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      load.rows[i].drop_overhang(first_vector_of(stage, l), Products::group(), vectors_);
    }
    return load;
  }

  template <int Do>
  DEVICE Arrived advance(Load& load, uint32_t stage, int l) const {
    Arrived now;
    Stage::template advance<Do>(now.rows, load.rows, w_, first_vector_of(stage, l) / 4 + Products::group());
    return now;
  }

  // A stage's loads from this one on. With a branch for each type, a loop over them is too large for LLVM to unroll.
  template <int First = 0>
  DEVICE void multiply_two_level(Products& products, Load (&loads)[kLoads], const char* x, uint32_t stage_to_read,
                                 int tokens) const {
    constexpr int kDo = kHasRoomForTwo ? Stage::kExpandThenRead : Stage::kRead | Stage::kExpand;
    const Arrived now[] = {advance<kDo>(loads[First], stage_to_read, First)};
    multiply(products, now, x, First * kLoadVectors, tokens, []() INLINE_LAMBDA {});
    if constexpr (First + 1 < kLoads) {
      multiply_two_level<First + 1>(products, loads, x, stage_to_read, tokens);
    }
  }

  // It calls refill() as early as it can without the wait for `loads` covering the new ones too.
  template <class Rows, class Refill>
  DEVICE void multiply(Products& products, const Rows (&loads)[kLoadsAtOnce], const char* x, int first_vector,
                       int tokens, Refill refill) const {
    if constexpr (kRefillsFirst) {
      refill();
      keep_loads_above();
      scheduling_barrier();
    }
    UNROLL
    for (int first = 0; first < kLoadsAtOnce * kLoadVectors; first += Products::kVectors) {
      Bytes16 weights[Products::kVectors][kLaneRows];
      unrolled<Products::kVectors, kLaneRows>([&](int v, int i) INLINE_LAMBDA {
        const int l = (first + v) / kLoadVectors;
        weights[v][i] = loads[l].rows[i].template values<T>(w_[i], tables_, (first + v) % kLoadVectors);
      });
      products.add(weights, x + x_.offset_of(first_vector + first, Products::group(), Products::x_row()), tokens);
      if (!kRefillsFirst && first == (kHasRoomForTwo ? 0 : kLoadVectors / 2 - Products::kVectors)) {
        refill();
      }
      scheduling_barrier();
    }
  }

  const GroupTables& tables_;
  const uint32_t vectors_;
  typename Stage::Row w_[kLaneRows];
  XStages<G, kLayout, kTokens, Products::kGroups, Stage::kRun> x_;
};

template <class T, class Format, MainLoop Loop, int Tokens, int Rows, int Span = 0>
struct TiledKernel {
  using Args = GemmArgs;
  static constexpr GemmTile kTile = listed({Format::kTraits, Loop, Tokens, Rows, 1, Span});
  static constexpr int kMaxThreads = kTile.max_threads;
  static constexpr bool kUsesMatrix = Loop == MainLoop::kTiled;
  template <class G>
  static constexpr bool kRunsOn = tile_runs_on(kTile, G::kSimd);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Scheduler = DenseTileScheduler<Tokens, Rows>;
    using Main = TiledLoop<G, T, Format, TiledKernel>;
    const Scheduler scheduler(args, block);
    typename Main::Products products;
    Main(args, scheduler).run(scheduler, products);
    const Args& later = reread_arguments(args);
    store_tile<T, Main>(later, Scheduler(later, block), products);
  }
};

}  // namespace vllm_rocm
