// A head's state S, in a workgroup's registers. For each token:
//
//   S <- decay S        d = beta (v - S^T k)        S <- S + k d^T        o = S^T q
//
//                  columns ->  | lane 0 | lane 1 | lane 16 | lane 17 | ...       four columns each
//   rows 0..3, 32..35, ...     |   0    |   1    |
//   rows 4..7, 36..39, ...     |   2    |   3    |                               eight lanes share a column
//
// A lane holds blocks of 4 x 4, so it loads whole vectors whichever way the state lies, and either way its neighbours
// load the rest of the sector.
#pragma once

#include "deltanet/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

template <class G>
class RecurrentState {
  static constexpr int kBlocks = kDeltaKeySize / 32;
  using Quad = Elements<float, 4>;

 public:
  DEVICE uint32_t first_column() const { return 4 * (thread_ / 16 * 2 + thread_ % 2); }
  DEVICE bool is_first_of_column() const { return first_row(0) == 0; }

  // Nothing here waits for an fp32 state, so the caller can work while it is on its way.
  DEVICE RecurrentState(const DeltaArgs& args, char* head, int columns) : args_(args), head_(head), columns_(columns) {
    if (args.state_dtype == DType::kF32) {
      read<4>([](const Words<4>& run, int e) INLINE_LAMBDA { return bit_cast<float>(run.word[e]); });
    } else {
      read<2>([&](const Words<2>& run, int e)
                  INLINE_LAMBDA { return widen_half(run.word[e / 2] >> e % 2 * 16, args.state_dtype); });
    }
  }

  DEVICE bool rows_are_adjacent() const { return args_.state_column_stride < args_.state.strides[2]; }

  // Otherwise each block lies transposed. A long loop does this before and after it, and a short one uses `Transposed`.
  DEVICE void transpose_unless_rows_are_adjacent() {
    const bool keeps = rows_are_adjacent();
    for_each_row([&](int b, int r) INLINE_LAMBDA {
      UNROLL
      for (int c = 0; c < r; ++c) {
        const float below = s_[b][r][c];
        const float above = s_[b][c][r];
        s_[b][r][c] = keeps ? below : above;
        s_[b][c][r] = keeps ? above : below;
      }
    });
  }

  // Returns o for this lane's columns. v is zero in all but the first lane of a column. The factors normalise q and k.
  template <bool Transposed = false>
  DEVICE Quad advance(const float* q, const float* k, const Quad& v, float decay, float beta, float q_factor = 1.0f,
                      float k_factor = 1.0f) {
    const auto s = [&](int b, int r, int c) INLINE_LAMBDA -> float& { return Transposed ? s_[b][c][r] : s_[b][r][c]; };
    Quad keys[kBlocks];
    UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      keys[b] = Quad::read(reinterpret_cast<const char*>(k), first_row(b));
    }
    float recalled[4] = {};
    for_each_row([&](int b, int r) INLINE_LAMBDA {
      UNROLL
      for (int c = 0; c < 4; ++c) {
        s(b, r, c) *= decay;
        recalled[c] += s(b, r, c) * keys[b][r];
      }
    });
    const Quad d = Quad::from([&](int c) INLINE_LAMBDA {
      return k_factor * beta * sum_over_alternate_lanes<G>(v[c] - k_factor * recalled[c]);
    });
    float out[4] = {};
    UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      const Quad queries = Quad::read(reinterpret_cast<const char*>(q), first_row(b));
      unrolled<4, 4>([&](int r, int c) INLINE_LAMBDA {
        s(b, r, c) += keys[b][r] * d[c];
        out[c] += s(b, r, c) * queries[r];
      });
    }
    return Quad::from([&](int c) INLINE_LAMBDA { return q_factor * sum_over_alternate_lanes<G>(out[c]); });
  }

  DEVICE void write() {
    // Worked out afresh, or the addresses and masks of the loads would hold registers all along.
    thread_ = materialize(thread_);
    if (args_.state_dtype == DType::kF32) {
      write([](char* to, const float (&run)[4])
                INLINE_LAMBDA { Quad::from([&](int e) INLINE_LAMBDA { return run[e]; }).write(to, 0); });
    } else {
      write([&](char* to, const float (&run)[4]) INLINE_LAMBDA {
        store(to, Words<2>{{narrow_half_pair({run[0], run[1]}, args_.state_dtype),
                            narrow_half_pair({run[2], run[3]}, args_.state_dtype)}});
      });
    }
  }

  DEVICE void write_to(char* head) {
    head_ = head;
    write();
  }

 private:
  DEVICE uint32_t first_row(int block) const { return 32 * block + 4 * (thread_ / 2 % 8); }

  template <class F>
  static DEVICE void for_each_row(F f) {
    unrolled<kBlocks, 4>(f);
  }

  DEVICE bool exists(int block) const {
    return static_cast<int>(first_row(block)) < args_.key_size && static_cast<int>(first_column()) < columns_;
  }

  // Of a block's run of four adjacent elements.
  DEVICE char* place(int block, int run) const {
    const int64_t row_stride = args_.state.strides[2];
    const int64_t offset = first_row(block) * row_stride + first_column() * args_.state_column_stride;
    return head_ + offset + run * max_of(row_stride, args_.state_column_stride);
  }

  // A block that does not exist is zeros.
  template <int RunWords, class Element>
  DEVICE void read(Element element_of) {
    Words<RunWords> runs[kBlocks][4] = {};
    UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      if (exists(b)) {
        UNROLL
        for (int i = 0; i < 4; ++i) {
          runs[b][i] = load<Words<RunWords>>(place(b, i));
        }
      }
    }
    for_each_row([&](int b, int i) INLINE_LAMBDA {
      UNROLL
      for (int e = 0; e < 4; ++e) {
        s_[b][i][e] = element_of(runs[b][i], e);
      }
    });
  }

  template <class Write>
  DEVICE void write(Write write_run) const {
    UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      if (exists(b)) {
        UNROLL
        for (int i = 0; i < 4; ++i) {
          write_run(place(b, i), s_[b][i]);
        }
      }
    }
  }

  const DeltaArgs& args_;
  char* head_;
  const int columns_;
  uint32_t thread_ = thread_index();
  float s_[kBlocks][4][4];
};

}  // namespace vllm_rocm
