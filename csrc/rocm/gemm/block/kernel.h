// The block GEMM multiplies quantized weights by a few tokens. The gate, the residual and the experts are arguments,
// and so are the norm and the dtype of X in a tile that stages X.
//
//            k ->  | iteration 0: wave 0 | iteration 1: wave 1 | ...        an iteration is a few steps
//   row tile 0     | step | step |
//   row tile 1     | step | step |
//
// A wave loads an iteration, waits and multiplies. Few registers and many waves keep memory busier than a pipeline
// does.
#pragma once

#include "gemm/block/dot_loop.h"
#include "gemm/block/epilogue.h"
#include "gemm/block/matrix_loop.h"
#include "gemm/few_rows.h"
#include "gemm/two_level/main_loop.h"
#include "platform/launch.h"

namespace vllm_rocm {

// T is the dtype of X, or void for a tile that stages or prepares it.
template <class Format, class T, MainLoop Loop, int Tokens, int Rows, int Span>
struct BlockKernel {
  using Args = BlockArgs;
  static constexpr GemmTile kTile = listed({Format::kTraits, Loop, Tokens, Rows, 0, Span});
  static constexpr int kMaxThreads = kTile.max_threads;
  static constexpr bool kIsTwoLevel = Format::kTraits.is_two_level;
  static constexpr bool kPreparesX = kTile.prepares_x();
  static constexpr bool kUsesMatrix = Loop == MainLoop::kMatrix;
  static constexpr int kResidentThreads = resident_threads(kTile);
  static constexpr int kResidentWorkgroups = Tokens <= 8;  // Or its loads would wait for each other to save registers.
  static constexpr bool kSplitsNorms = !std::is_same_v<T, f16> && !Format::kTraits.is_row_major;
  template <class G>
  static constexpr bool kRunsOn = tile_runs_on(kTile, G::kSimd);

  static DEVICE uint32_t blocks_of(const Args& args) { return args.blocks; }

  static DEVICE bool is_by_team(const Args& args) { return kIsTwoLevel && args.gating == Gating::kByTeam; }

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Scheduler = BlockScheduler<G, Tokens, kTile.has(kExperts)>;
    using OneLevel = std::conditional_t<kUsesMatrix, BlockMatrixLoop<G, Format, BlockKernel, T>,
                                        BlockDotLoop<G, Format, BlockKernel>>;
    using Main = std::conditional_t<kIsTwoLevel, TwoLevelMainLoop<G, BlockKernel>, OneLevel>;
    using Epilogue = BlockEpilogue<G, BlockKernel, Scheduler>;
    using Sums = WaveSums<G, BlockKernel>;
    if (!Format::kTraits.is_row_major && __builtin_expect(block.index < args.dense_blocks, false)) {
      multiply_dense_rows<G>(args, block.index);
      return;
    }
    Scheduler scheduler(args, block.index - args.dense_blocks);
    if (scheduler.tokens() <= 0) {
      return;
    }
    const uint32_t wave = agreed(wave_index<G>());
    uint32_t k_wave = wave;
    if (Scheduler::is_by_token(args)) {
      const uint32_t choice = args.team_waves.divide(wave);
      k_wave -= choice * args.k_waves;
      scheduler.take_pair(args, choice);
    }

    if (kSplitsNorms && args.has_squares) {
      // The last waves have the least of k.
      NO_UNROLL
      for (int token = args.waves - 1 - wave; token < scheduler.tokens(); token += args.waves) {
        Sums::norm_factors(args.waves)[token] = finish_norm<G>(args, scheduler.x_row(args, token));
      }
    }

    const auto x_row = [&](int t) INLINE_LAMBDA { return scheduler.x_row(args, t); };
    typename Main::X x(args, reinterpret_cast<char*>(Sums::of_wave(wave)), x_row);
    Main main;
    if (scheduler.expert() != kNoExpert) {
      if constexpr (kIsTwoLevel) {
        const bool is_up = is_by_team(args) && wave >= args.k_waves;
        const RowRange rows = scheduler.rows(args);
        main.run(args, is_by_team(args) ? rows.of_team(is_up) : rows, x, k_wave - is_up * args.k_waves);
      } else {
        main.aim(args, scheduler.rows(args), x);
        loop_over_k(args, main, x, k_wave);
      }
    }

    const Args& later = reread_arguments(args);
    const Epilogue epilogue(later, scheduler);
    const auto first_element = epilogue.first();
    if constexpr (kTile.stages_x()) {
      wave_barrier();
      if (later.norm.weight) {
        unrolled<1, Tokens>([&](int, int t) INLINE_LAMBDA { Sums::put(0, t, Sums::kSquares, x.squares(t)); });
      }
    }
    const float weight = scheduler.weight();
    main.sums.for_each_sum([&](int part, int t, int r, float sum)
                               INLINE_LAMBDA { Sums::put(part, t, r, weight * sum); });
    block_barrier();
    epilogue.run(first_element, std::is_same_v<T, bf16> ? kBf16Divisor : Format::kF16Divisor);
  }

 private:
  // Only the last iteration can run past the end of k. It has a copy of the code to itself, so the loop has no test.
  template <class Main>
  static DEVICE void loop_over_k(const Args& args, Main& main, typename Main::X& x, uint32_t iteration) {
    constexpr uint32_t kVectors = Main::kDepth * kStepVectors;
    const auto run_iteration = [&](bool is_tail) INLINE_LAMBDA {
      x.fetch_before_weights(iteration, is_tail);
      main.fetch(args, iteration, is_tail);
      x.fetch_after_weights(iteration, is_tail);
      keep_loads_above();
      scheduling_barrier();
      x.arrive(is_tail);
      main.multiply(args.groups, x, is_tail);
    };
    NO_UNROLL
    for (; iteration < args.vectors / kVectors; iteration += args.k_waves) {
      run_iteration(false);
    }
    if (__builtin_expect(iteration * kVectors < args.vectors, false)) {
      run_iteration(true);
    }
  }

  // A workgroup has a few rows and one token.
  template <class G>
  static DEVICE void multiply_dense_rows(const Args& args, uint32_t block) {
    const uint32_t row_block = block / args.out.n;
    const uint32_t token = block - row_block * args.out.n;
    WeightPart part{};
    int64_t stride = 0;
    UNROLL
    for (const DensePart& each : args.dense_parts) {
      part.take_if(row_block >= each.first_tile, each);
      stride += (row_block >= each.first_tile) * (each.stride - stride);
    }
    const int first_row = (row_block - part.first_tile) * kFewRows;
    const auto row_of = [&](int r) INLINE_LAMBDA { return part.w + min_of(first_row + r, part.rows - 1) * stride; };
    const auto multiply = [&]<class Half>(Half) INLINE_LAMBDA {
      const MatrixView& plain = kPreparesX ? args.plain_x : args.x;
      const char* x = plain.data + token * plain.stride;
      return FewRows<G>::template multiply<Half, Half>(x, args.norm, 8 * args.vectors, args.waves * G::kWave, row_of);
    };
    const FewRows<G> rows = args.out.dtype == DType::kF16 ? multiply(f16{}) : multiply(bf16{});
    const float factor = kSplitsNorms && args.has_squares ? finish_norm<G>(args, token) : 1.0f;
    if (const int row = first_row + thread_index(); thread_index() < kFewRows && row < part.rows) {
      const float value = scaled_and_biased(args.out, part.bias, token, row, factor * rows.result(thread_index()));
      args.out.y[token * args.out.y_stride + part.first_column + row] = narrow_half(value, args.out.dtype);
    }
  }
};

}  // namespace vllm_rocm
