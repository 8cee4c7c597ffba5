// All that lies between two products in a layer that normalises its branches. A workgroup has one row.
//
//   out    = (residual + N(branch)) * scale
//   normed = N(out), which the next product reads
#pragma once

#include "norm/row.h"

namespace vllm_rocm {

template <class T>
struct add_normed_branch {
  using Args = BranchArgs;
  static constexpr int kMaxThreads = kNormMaxThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    // Every load is issued before the first sum, so that a lone row waits for memory once.
    const Row branch = read(args, args.branch, block.index);
    const Row residual = read(args, args.residual, block.index);
    const Row second = read(args, args.second, block.index);
    const Row after = read(args, {args.after.weight, 0}, 0);
    const Row of_first = read(args, {args.of_first.weight, 0}, 0);
    const Row of_second = read(args, {args.of_second.weight, 0}, 0);
    const Row next = read(args, {args.next.weight, 0}, 0);
    const float scale = args.scale ? read_float(args.scale, 0, args.scale_dtype) : 1.0f;

    Values y = widened(branch);
    if (args.second.data) {
      Values other = widened(second);
      normalise<G>(args, y, args.of_first, of_first, 0);
      normalise<G>(args, other, args.of_second, of_second, 1);
      each([&](int v, int i) INLINE_LAMBDA { y.at[v][i] += other.at[v][i]; });
    }
    normalise<G>(args, y, args.after, after, 2);
    each([&](int v, int i) INLINE_LAMBDA { y.at[v][i] = (residual.vectors[v][i] + y.at[v][i]) * scale; });
    const Row out = rounded(y);
    const size_t offset = size_t{args.width} * sizeof(T) * block.index;
    write(args, args.out + offset, out);
    if (args.next.weight) {
      y = widened(out);
      normalise<G>(args, y, args.next, next, 3);
      write(args, args.normed + offset, rounded(y));
    }
  }

 private:
  using Vector = Elements<T, 8>;

  // A lane's part of a row. What lies beyond the row's end is zero.
  struct Row {
    Vector vectors[kBranchVectors];
  };
  struct Values {
    float at[kBranchVectors][8];
  };

  template <class F>
  static DEVICE void each(F f) {
    unrolled<kBranchVectors, 8>(f);
  }

  static DEVICE uint32_t start_of(const Args& args, int vector) { return 8 * (vector * args.threads + thread_index()); }

  static DEVICE Row read(const Args& args, BranchRows rows, uint32_t index) {
    Row row = {};
    UNROLL
    for (int v = 0; v < kBranchVectors; ++v) {
      if (rows.data && start_of(args, v) < args.width) {
        row.vectors[v] = Vector::read(rows.data + index * rows.stride, start_of(args, v));
      }
    }
    return row;
  }

  static DEVICE void write(const Args& args, char* to, const Row& row) {
    UNROLL
    for (int v = 0; v < kBranchVectors; ++v) {
      if (start_of(args, v) < args.width) {
        row.vectors[v].write(to, start_of(args, v));
      }
    }
  }

  static DEVICE Values widened(const Row& row) {
    Values values;
    each([&](int v, int i) INLINE_LAMBDA { values.at[v][i] = row.vectors[v][i]; });
    return values;
  }

  static DEVICE Row rounded(const Values& values) {
    Row row;
    UNROLL
    for (int v = 0; v < kBranchVectors; ++v) {
      row.vectors[v] = Vector::from([&](int i) INLINE_LAMBDA { return values.at[v][i]; });
    }
    return row;
  }

  // Each of a row's sums has its own `number`, and so its own LDS, which saves a second barrier.
  template <class G>
  static DEVICE void normalise(const Args& args, Values& values, const BranchNorm& norm, const Row& weight,
                               int number) {
    float squares = 0.0f;
    each([&](int v, int i) INLINE_LAMBDA { squares += values.at[v][i] * values.at[v][i]; });
    const int waves = args.threads / G::kWave;
    const float total = sum_over_waves<G>(squares, lds<float>() + number * waves, waves);
    const float rstd = fast_rsqrt(total * args.inverse_width + norm.epsilon);
    each([&](int v, int i) INLINE_LAMBDA { values.at[v][i] *= rstd * (weight.vectors[v][i] + norm.weight_offset); });
  }
};

}  // namespace vllm_rocm
