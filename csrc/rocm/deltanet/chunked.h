// The gated delta rule, 32 tokens at a time on the matrix tile. A wave keeps 16 columns of a head's state S in its
// accumulators, and needs nothing from any other wave. With a chunk's tokens as the rows of Q, K and V:
//
//   D = solve (V - key_factors (K S))                  every token's d at once
//   O = query_factors (Q S) + attend D
//   S <- decay S + K^T (update_factors D)
//
// Let G[t][j] be the product of the decays after token j through token t, and q and k be normalised. Then
//
//   solve              (I + A)^-1 diag(beta), where A[t][j] = beta[t] G[t][j] (k[t] . k[j]) for j < t
//   attend[t][j]       G[t][j] (q[t] . k[j]) for j <= t
//   key_factors[t]     the decay from the chunk's start through t, over the length of k[t]. Likewise for q.
//   update_factors[j]  G[last][j], over the length of k[j]
//
// The wave holds all of these transposed, so that each product's result is the next one's x operand.
#pragma once

#include "deltanet/sequences.h"
#include "deltanet/terms.h"
#include "platform/elements.h"
#include "platform/launch.h"
#include "platform/lds_copy.h"

namespace vllm_rocm {

// Brings a head's records into LDS, one chunk ahead of their use.
template <class G>
class RecordReader {
  static constexpr bool kIsAsync = G::kSimd.lds_path == LdsPath::kAsync;
  static constexpr int kPassBytes = 16 * chunked_threads(G::kSimd);
  static constexpr int kKeyPasses = sizeof(KeyRecord) / kPassBytes;
  static constexpr int kPasses = (sizeof(ChunkRecords) + kPassBytes - 1) / kPassBytes;
  static_assert(sizeof(KeyRecord) % kPassBytes == 0);

 public:
  DEVICE RecordReader(const DeltaArgs& args, uint32_t head, int64_t chunk)
      : args_(args),
        key_(args.key_records + chunk * args.key_heads + head / args.group),
        value_(args.value_records + chunk * args.value_heads + head) {}

  DEVICE void begin() {
    const char* key = reinterpret_cast<const char*>(key_) + offset(0);
    const char* value = reinterpret_cast<const char*>(value_) + offset(0);
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* from = pass < kKeyPasses ? key + pass * kPassBytes : value + (pass - kKeyPasses) * kPassBytes;
      if constexpr (!kIsAsync) {
        staged_[pass] = load<Bytes16>(exists(pass) ? from : value);  // No load then waits behind a branch.
      } else if (exists(pass)) {
        copy_async<false>(destination(pass), from, true);
      }
    }
    commit_copies();
    key_ += args_.key_heads;
    value_ += args_.value_heads;
  }

  // Returns the records that were begun last, and frees those before them. Every thread must call this.
  DEVICE const ChunkRecords& finish() {
    if constexpr (!kIsAsync) {
      block_barrier();
      UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        if (exists(pass)) {
          store(destination(pass), staged_[pass]);
        }
      }
    }
    wait_for_copies<G, 0>();
    block_barrier();
    const ChunkRecords& records = lds<ChunkRecords>()[filling_];
    filling_ ^= kIsAsync;
    return records;
  }

 private:
  static DEVICE uint32_t offset(int pass) { return 16 * thread_index() + pass * kPassBytes; }
  static DEVICE bool exists(int pass) { return pass + 1 < kPasses || offset(pass) < sizeof(ChunkRecords); }
  DEVICE char* destination(int pass) const {
    return reinterpret_cast<char*>(lds<ChunkRecords>() + filling_) + offset(0) + pass * kPassBytes;
  }

  const DeltaArgs& args_;
  const KeyRecord* key_;
  const ValueRecord* value_;
  uint32_t filling_ = 0;
  Bytes16 staged_[kPasses] = {};
};

template <class G, class T>
class ChunkedState {
  using Tile = MatrixTile<G>;
  using Acc = typename Tile::Acc;
  using Operand = typename Tile::Operand;
  static constexpr int kStateTiles = kDeltaKeySize / 16;

 public:
  // A lane's rows of the tile stand for adjacent columns, so that it moves them at once. They stay packed until they
  // are used, or their loads would be waited for at once.
  using Columns = std::conditional_t<Tile::kRows == 2, uint32_t, uint16_t>;
  using Values = uint32_t[kTokenTiles][Tile::kCols];

  static DEVICE int first_column() { return 16 * wave_index<G>() + Tile::kRows * Tile::row(0); }
  static DEVICE int token(int j, int c) { return 16 * j + Tile::col(c); }

  // Calls f(row, r, element) for each of this lane's elements of S.
  template <class F>
  DEVICE void for_each_element(F f) {
    UNROLL
    for (int j = 0; j < kStateTiles; ++j) {
      unrolled<Tile::kRows, Tile::kCols>([&](int r, int c)
                                             INLINE_LAMBDA { f(16 * j + Tile::col(c), r, s_[j].at[r][c]); });
      scheduling_barrier();
    }
  }

  // Turns V into O, and calls `exchange` as soon as it has, so that the next V arrives while the state is updated.
  template <class Exchange>
  DEVICE void advance(const ChunkRecords& records, Values& values, Exchange exchange) {
    const ValueRecord& head = records.value;
    Acc recalled[kTokenTiles];
    Acc out[kTokenTiles];
    read_state(records.key, recalled, out);
    const Terms<G, bf16> errors([&](int j, int r, int c) INLINE_LAMBDA {
      return widen(T{static_cast<uint16_t>(values[j][c] >> 16 * r)}) -
             head.key_factors[token(j, c)] * recalled[j].at[r][c];
    });
    Acc d[kTokenTiles];
    UNROLL
    for (int j = 0; j < kTokenTiles; ++j) {
      d[j] = product(errors, head.solve, j);
    }
    const Terms<G, bf16> d_terms([&](int j, int r, int c) INLINE_LAMBDA { return d[j].at[r][c]; });
    UNROLL
    for (int j = 0; j < kTokenTiles; ++j) {
      const Acc attended = product(d_terms, head.attend, j);
      UNROLL
      for (int c = 0; c < Tile::kCols; ++c) {
        float results[2] = {};
        UNROLL
        for (int r = 0; r < Tile::kRows; ++r) {
          results[r] = head.query_factors[token(j, c)] * out[j].at[r][c] + attended.at[r][c];
          d[j].at[r][c] *= head.update_factors[token(j, c)];
        }
        values[j][c] = narrow_pair<T>(results[0], results[1]);
      }
    }
    exchange();
    update_state(records, d);
  }

 private:
  static DEVICE Operand operand(const StoredOperand& stored) {
    return MatrixChain<G>::template load_operand<Role::kY>(stored.bytes);
  }

  // Matrix units cut their sums, and do not round them. So the small terms' products have a sum of their own.
  DEVICE void read_state(const KeyRecord& record, Acc (&recalled)[kTokenTiles], Acc (&out)[kTokenTiles]) const {
    const RowScales<G, T> scales(s_);
    Acc large[kTokenTiles] = {};
    Acc small[kTokenTiles] = {};
    Acc queried[kTokenTiles] = {};
    UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      const Terms<G, T> s([&](int half, int r, int c)
                              INLINE_LAMBDA { return scales.scaled(r, s_[2 * step + half].at[r][c]); });
      UNROLL
      for (int j = 0; j < kTokenTiles; ++j) {
        const Operand k = operand(record.k[step][j]);
        const Operand q = operand(record.q[step][j]);
        UNROLL
        for (int i = 0; i < kExactTerms; ++i) {
          Tile::template multiply_add<T>(i ? small[j] : large[j], s.term[i], k);
          if (i < kOutputTerms) {
            Tile::template multiply_add<T>(queried[j], s.term[i], q);
          }
        }
        scheduling_barrier();
      }
    }
    UNROLL
    for (int j = 0; j < kTokenTiles; ++j) {
      unrolled<Tile::kRows, Tile::kCols>([&](int r, int c) INLINE_LAMBDA {
        recalled[j].at[r][c] = scales.unscaled(r, large[j].at[r][c] + small[j].at[r][c]);
        out[j].at[r][c] = scales.unscaled(r, queried[j].at[r][c]);
      });
    }
  }

  // It leaves out the products that are smaller than y's last term, and the zeros above y's diagonal.
  template <int Count>
  static DEVICE Acc product(const Terms<G, bf16>& x, const StoredOperand (&y)[Count][kTokenTiles], int tile) {
    Acc large{};
    Acc small{};
    UNROLL
    for (int j = 0; j < Count; ++j) {
      const Operand y_term = operand(y[j][tile]);
      UNROLL
      for (int i = 0; i + j < Count; ++i) {
        if (tile == 0) {
          Tile::template multiply_add<bf16, 16, 1>(i + j ? small : large, x.term[i], y_term);
        } else {
          Tile::template multiply_add<bf16>(i + j ? small : large, x.term[i], y_term);
        }
      }
      scheduling_barrier();
    }
    unrolled<Tile::kRows, Tile::kCols>([&](int r, int c) INLINE_LAMBDA { large.at[r][c] += small.at[r][c]; });
    return large;
  }

  DEVICE void update_state(const ChunkRecords& records, const Acc (&d)[kTokenTiles]) {
    const RowScales<G, T> scales(d);
    const Terms<G, T> x([&](int j, int r, int c) INLINE_LAMBDA { return scales.scaled(r, d[j].at[r][c]); });
    const float decay = records.value.decay;
    UNROLL
    for (int j = 0; j < kStateTiles; ++j) {
      const Operand k = operand(records.key.k_transposed[j]);
      Acc change{};
      UNROLL
      for (int i = kExactTerms - 1; i >= 0; --i) {
        Tile::template multiply_add<T>(change, x.term[i], k);
      }
      unrolled<Tile::kRows, Tile::kCols>([&](int r, int c) INLINE_LAMBDA {
        s_[j].at[r][c] = fused_multiply_add(decay, s_[j].at[r][c], scales.unscaled(r, change.at[r][c]));
        anchor(s_[j].at[r][c]);
      });
      scheduling_barrier();
    }
  }

  Acc s_[kStateTiles];
};

template <class T>
struct chunked_delta_rule {
  using Args = DeltaArgs;
  static constexpr int kMaxThreads = kChunkThreads;
  static constexpr bool kUsesMatrix = true;
  static constexpr bool kSpendsRegisters = true;
  template <class G>
  static constexpr bool kRunsOn = has_chunked_kernels(G::kSimd);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using State = ChunkedState<G, T>;
    using Columns = typename State::Columns;
    const int index = block.index / args.value_heads;
    const uint32_t head = block.index % args.value_heads;
    const Sequence sequence = Sequence::of(args.sequences, index);
    if (!sequence.is_chunked(args)) {
      return;
    }
    // A lane past the last column repeats that one, and stores nothing.
    const int own_column = block.split * (16 * chunked_threads(G::kSimd) / G::kWave) + State::first_column();
    const int column = min_of(own_column, args.value_size - MatrixTile<G>::kRows);
    const bool stores = column == own_column;
    // Calls f(j, c, place, whether the token exists) for this lane's tokens of a chunk.
    const auto for_each_token = [&](const Strided& tensor, int first, auto f) INLINE_LAMBDA {
      char* const start = tensor.at(first + State::token(0, 0), head) + 2 * column;
      const int left = sequence.end - first - State::token(0, 0);
      unrolled<kTokenTiles, MatrixTile<G>::kCols>([&](int j, int c) INLINE_LAMBDA {
        const int ahead = State::token(j, c) - State::token(0, 0);
        f(j, c, start + ahead * tensor.strides[0], ahead < left);
      });
    };
    typename State::Values values;
    const char* const first_value = args.v.at(sequence.first, head) + 2 * column;
    const auto fetch = [&](int j, int c, const char* from, bool exists)
                           INLINE_LAMBDA { values[j][c] = load<Columns>(exists ? from : first_value); };

    RecordReader<G> reader(args, head, first_chunk_of(index, sequence.first));
    State state;
    read_state(args, args.state.at(sequence.slot, head) + column * args.state_column_stride, state);
    reader.begin();
    for_each_token(args.v, sequence.first, fetch);
    NO_UNROLL
    for (int first = sequence.first; first < sequence.end; first += kChunkTokens) {
      const ChunkRecords& records = reader.finish();
      if (first + kChunkTokens < sequence.end) {
        reader.begin();
      }
      state.advance(records, values, [&]() INLINE_LAMBDA {
        for_each_token(args.out, first, [&](int j, int c, char* to, bool exists) INLINE_LAMBDA {
          if (exists && stores) {
            store(to, static_cast<Columns>(values[j][c]));
          }
        });
        for_each_token(args.v, first + kChunkTokens, fetch);
      });
    }
    if (const Args& later = reread_arguments(args); stores) {
      write_state(later, later.state.at(sequence.slot, head) + column * later.state_column_stride, state);
    }
  }

 private:
  template <class State>
  static DEVICE void read_state(const Args& args, const char* column, State& state) {
    const auto read_all = [&](auto read) INLINE_LAMBDA {
      state.for_each_element([&](int row, int r, float& element) INLINE_LAMBDA {
        const float value =
            read(column + min_of(row, args.key_size - 1) * args.state.strides[2] + r * args.state_column_stride);
        element = row < args.key_size ? value : 0.0f;
      });
    };
    if (args.state_dtype == DType::kF32) {
      read_all([](const char* from) INLINE_LAMBDA { return load<float>(from); });
    } else {
      read_all([&](const char* from) INLINE_LAMBDA { return widen_half(load<uint16_t>(from), args.state_dtype); });
    }
  }

  template <class State>
  static DEVICE void write_state(const Args& args, char* column, State& state) {
    state.for_each_element([&](int row, int r, float element) INLINE_LAMBDA {
      if (row < args.key_size) {
        write_float(column + row * args.state.strides[2] + r * args.state_column_stride, element, args.state_dtype);
      }
    });
  }
};

}  // namespace vllm_rocm
