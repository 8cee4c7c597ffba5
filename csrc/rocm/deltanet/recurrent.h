// The gated delta rule token by token, with a head's state S in registers. For each token:
//
//   S <- decay S        d = beta (v - S^T k)        S <- S + k d^T        o = S^T q
//
//                  columns ->  | lane 0 | lane 1 | lane 16 | lane 17 | ...       four columns each
//   rows 0..3, 32..35, ...     |   0    |   1    |
//   rows 4..7, 36..39, ...     |   2    |   3    |                               eight lanes share a column
//
// A lane holds blocks of 4 x 4, so it loads whole vectors whichever way the state lies, and either way its neighbours
// load the rest of the sector. Tokens are staged in LDS, 16 at a time, while the ones before them are worked on.
#pragma once

#include "deltanet/token_stager.h"
#include "platform/launch.h"

namespace vllm_rocm {

template <class G>
class RecurrentState {
  static constexpr int kBlocks = kDeltaKeySize / 32;
  using Quad = Elements<float, 4>;

 public:
  DEVICE uint32_t first_column() const { return 4 * (thread_ / 16 * 2 + thread_ % 2); }
  DEVICE bool is_first_of_column() const { return first_row(0) == 0; }

  DEVICE RecurrentState(const DeltaArgs& args, char* head, int columns) : args_(args), head_(head), columns_(columns) {
    if (args.state_dtype == DType::kF32) {
      read([](const char* from) INLINE_LAMBDA { return Quad::read(from, 0); });
    } else {
      read([&](const char* from) INLINE_LAMBDA {
        const Words<2> pairs = load<Words<2>>(from);
        return Quad::from([&](int i)
                              INLINE_LAMBDA { return widen_half(pairs.word[i / 2] >> i % 2 * 16, args.state_dtype); });
      });
    }
  }

  // Returns o for this lane's columns. v is zero in all but the first lane of a column.
  DEVICE Quad advance(const float* q, const float* k, const Quad& v, float decay, float beta) {
    Quad keys[kBlocks];
    UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      keys[b] = Quad::read(reinterpret_cast<const char*>(k), first_row(b));
    }
    float recalled[4] = {};
    for_each_row([&](int b, int r) INLINE_LAMBDA {
      UNROLL
      for (int c = 0; c < 4; ++c) {
        s_[b][r][c] *= decay;
        recalled[c] += s_[b][r][c] * keys[b][r];
      }
    });
    const Quad d =
        Quad::from([&](int c) INLINE_LAMBDA { return beta * sum_over_alternate_lanes<G>(v[c] - recalled[c]); });
    float out[4] = {};
    UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      const Quad queries = Quad::read(reinterpret_cast<const char*>(q), first_row(b));
      unrolled<4, 4>([&](int r, int c) INLINE_LAMBDA {
        s_[b][r][c] += keys[b][r] * d[c];
        out[c] += s_[b][r][c] * queries[r];
      });
    }
    return Quad::from([&](int c) INLINE_LAMBDA { return sum_over_alternate_lanes<G>(out[c]); });
  }

  DEVICE void write() {
    // Worked out afresh, or the addresses and masks of the loads would hold registers all along.
    thread_ = materialize(thread_);
    transpose_unless_rows_are_adjacent();
    for_each_row([&](int b, int i) INLINE_LAMBDA {
      const float (&run)[4] = s_[b][i];
      if (!exists(b)) {
        return;
      }
      if (args_.state_dtype == DType::kF32) {
        Quad::from([&](int e) INLINE_LAMBDA { return run[e]; }).write(place(b, i), 0);
      } else {
        store(place(b, i), Words<2>{{narrow_half_pair({run[0], run[1]}, args_.state_dtype),
                                     narrow_half_pair({run[2], run[3]}, args_.state_dtype)}});
      }
    });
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
  DEVICE bool rows_are_adjacent() const { return args_.state_column_stride < args_.state.strides[2]; }

  // Of a block's run of four adjacent elements. A block that does not exist stands for the head's first.
  DEVICE char* place(int block, int run) const {
    const int64_t row_stride = args_.state.strides[2];
    const int64_t offset = first_row(block) * row_stride + first_column() * args_.state_column_stride;
    return head_ + (exists(block) ? offset : 0) + run * max_of(row_stride, args_.state_column_stride);
  }

  template <class Read>
  DEVICE void read(Read read_run) {
    Quad runs[kBlocks][4];
    for_each_row([&](int b, int i) INLINE_LAMBDA { runs[b][i] = read_run(place(b, i)); });
    for_each_row([&](int b, int i) INLINE_LAMBDA {
      UNROLL
      for (int e = 0; e < 4; ++e) {
        s_[b][i][e] = exists(b) ? runs[b][i][e] : 0.0f;
      }
    });
    transpose_unless_rows_are_adjacent();
  }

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

  const DeltaArgs& args_;
  char* const head_;
  const int columns_;
  uint32_t thread_ = thread_index();
  float s_[kBlocks][4][4];
};

struct recurrent_delta_rule {
  using Args = DeltaArgs;
  static constexpr int kMaxThreads = kRecurrentThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr int kResidentWorkgroups = 2;  // One loads its state while the other works on its own.

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const uint32_t head = block.index % args.value_heads;
    const Sequence sequence = Sequence::of(args.sequences, static_cast<int>(block.index / args.value_heads) - 1);
    if (sequence.length() <= 0 || sequence.is_chunked(args)) {
      return;
    }
    const int first_column = block.split * kRecurrentColumns;
    const auto stager = [&](int first) INLINE_LAMBDA {
      return TokenStager<G>(reread_arguments(args), head, first_column, first, sequence.end);
    };
    if (sequence.slot < 0) {
      for (int first = sequence.first; first < sequence.end; first += kRecurrentTokens) {
        stager(first).store_halves(Bytes16{});
      }
      return;
    }

    const HeadGates gates(args.gates, head);
    FetchedToken token = stager(sequence.first).fetch();
    char* const stored = args.state.at(sequence.slot, head) + first_column * args.state_column_stride;
    RecurrentState<G> state(args, stored, args.value_size - first_column);
    NO_UNROLL
    for (int first = sequence.first; first < sequence.end; first += kRecurrentTokens) {
      stager(first).stage(token, gates);
      block_barrier();
      if (first + kRecurrentTokens < sequence.end) {
        token = stager(first + kRecurrentTokens).fetch();
      }
      advance(state, min_of(sequence.end - first, kRecurrentTokens));
      block_barrier();
      stager(first).store_result();
    }
    state.write();
  }

 private:
  template <class G>
  static DEVICE void advance(RecurrentState<G>& state, int tokens) {
    auto& staged = *lds<StagedTokens>();
    NO_UNROLL
    for (int t = 0; t < tokens; ++t) {
      char* const row = reinterpret_cast<char*>(staged.v[t]);
      // The result takes v's place, so only the lane that writes there reads.
      const auto v =
          state.is_first_of_column() ? Elements<float, 4>::read(row, state.first_column()) : Elements<float, 4>{};
      const auto out = state.advance(staged.q[t], staged.k[t], v, staged.decay[t], staged.beta[t]);
      if (state.is_first_of_column()) {
        out.write(row, state.first_column());
      }
    }
  }
};

}  // namespace vllm_rocm
