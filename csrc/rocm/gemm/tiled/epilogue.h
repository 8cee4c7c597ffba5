// Stores the tiled GEMM's sums from their registers: as Y, or under split-K as they are.
#pragma once

#include "gemm/epilogue.h"

namespace vllm_rocm {

template <class Loop, class Scheduler>
DEVICE void store_partial_sums(const EpilogueArgs& out, const Scheduler& scheduler,
                               const typename Loop::Products& products) {
  using Products = typename Loop::Products;
  const WeightPart& part = scheduler.part();
  UNROLL
  for (int c = 0; c < Products::kLaneTokens; ++c) {
    if (Products::token(c) >= scheduler.tokens()) {
      continue;
    }
    const int token = scheduler.y_row(Products::token(c));
    float* sums = out.partials + (int64_t{scheduler.split()} * out.n + token) * out.m + part.first_column;
    UNROLL
    for (int i = 0; i < Products::kLaneRows; ++i) {
      if (const int row = scheduler.row_in_part(Loop::row(i)); row < part.rows) {
        sums[row + (scheduler.is_up(Loop::row(i)) ? part.rows : 0)] = products.sum(i, c);
      }
    }
  }
}

// Adds the bias, gates, adds the residual, and rounds once. Without `HasAddends` there is no bias and no residual.
template <class T, class Loop, bool Gated, bool HasAddends, class Scheduler>
DEVICE void store_results(const GemmArgs& args, const Scheduler& scheduler, const typename Loop::Products& products) {
  using Products = typename Loop::Products;
  constexpr int kColumns = Products::kLaneRows >> Gated;
  constexpr int kBatch = HasAddends ? 4 : 1;  // No load can pass a store, so the loads of so many tokens go first.
  static_assert(Products::kLaneTokens % kBatch == 0);
  const EpilogueArgs& out = args.out;
  const WeightPart& part = scheduler.part();
  const uint16_t* up_bias = Gated ? args.later_parts[0].bias : nullptr;
  int rows[kColumns];
  int64_t bias_columns[kColumns];
  UNROLL
  for (int i = 0; i < kColumns; ++i) {
    rows[i] = scheduler.row_in_part(Loop::row(i));
    bias_columns[i] = HasAddends ? bias_column_offset(out.bias, min_of(rows[i], part.rows - 1)) : 0;
  }
  UNROLL
  for (int first = 0; first < Products::kLaneTokens; first += kBatch) {
    float values[kBatch][kColumns];
    unrolled<kBatch, kColumns>([&](int b, int i) INLINE_LAMBDA {
      const int token = scheduler.x_row(Products::token(first + b));
      const auto addend = [&](const uint16_t* data, int64_t at) INLINE_LAMBDA { return widen(T{data[at]}); };
      const auto biased = [&](int lane_row, const uint16_t* bias) INLINE_LAMBDA {
        const float sum = products.sum(lane_row, first + b);
        return HasAddends && bias ? sum + addend(bias, bias_row_offset(out.bias, token) + bias_columns[i]) : sum;
      };
      values[b][i] = biased(i, part.bias);
      if constexpr (Gated) {
        values[b][i] = activated(out.activation, values[b][i]) * biased(kColumns + i, up_bias);
      }
      if (HasAddends && out.residual) {
        values[b][i] += addend(out.residual, token * out.y_stride + part.first_column + min_of(rows[i], part.rows - 1));
      }
    });
    unrolled<kBatch, kColumns>([&](int b, int i) INLINE_LAMBDA {
      if (const int t = Products::token(first + b); t < scheduler.tokens() && rows[i] < part.rows) {
        out.y[scheduler.y_row(t) * out.y_stride + part.first_column + rows[i]] = narrow<T>(values[b][i]).bits;
      }
    });
  }
}

template <class T, class Loop, class Scheduler>
DEVICE void store_tile(const GemmArgs& args, const Scheduler& scheduler, const typename Loop::Products& products) {
  if (args.out.partials) {
    store_partial_sums<Loop>(args.out, scheduler, products);
  } else if (args.is_gated) {
    if constexpr (Loop::kCanGate) {
      store_results<T, Loop, true, true>(args, scheduler, products);
    }
  } else if (scheduler.part().bias || args.out.residual) {
    store_results<T, Loop, false, true>(args, scheduler, products);
  } else {
    store_results<T, Loop, false, false>(args, scheduler, products);
  }
}

}  // namespace vllm_rocm
