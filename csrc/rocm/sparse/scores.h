// Scores the blocks that queries see. A score is the sum, over the heads, of ReLU(q . the block's key).
//
// A workgroup keeps a tile of queries in LDS, and its splits take turns with the keys. A wave holds its keys in
// registers while it goes through the heads. The queries of a tile that share a sequence share those loads.
#pragma once

#include "platform/lds_copy.h"
#include "platform/mma.h"
#include "platform/packed.h"
#include "sparse/queries.h"

namespace vllm_rocm {

// Adjacent queries of a tile that have one sequence.
struct QueryRun {
  int first;
  int end;
  uint32_t sequence;
  uint32_t blocks;  // The most that one of them sees.
  char* scores;     // Of the tile's first query.

  // A block past the end repeats the last one. A page outside the cache reads as zeros.
  DEVICE const char* key(const ScoreArgs& args, uint32_t block) const {
    const PagedRow row = PagedRow::of(args.pages, sequence, min_of(block, blocks - 1), args.q.data);
    const char* key = args.keys + row.page * args.page_stride + row.offset * args.key_stride;
    return row.page < args.pages.count ? key : row_of_zeros<2 * kMaxIndexHead>();
  }

  DEVICE void write(const ScoreArgs& args, int query, uint32_t block, float score) const {
    if (query >= first && query < end && block < blocks) {
      store(scores + query * args.score_stride + 4 * block, score);
    }
  }
};

// Beyond the head's end this repeats its last vector, and the queries are zero there.
DEVICE Bytes16 key_vector(const ScoreArgs& args, const char* key, uint32_t vector) {
  return load<Bytes16>(key + 16 * min_of(vector, args.last_vector));
}

template <class G, int Width>
DEVICE char* staged_vector(const ScoreArgs& args, int query, int head, int vector) {
  constexpr Simd kSimd = G::kSimd;
  const int pitch = score_query_pitch(kSimd, args.heads.value, Width);
  return lds<char>() + kScoreQueriesOffset + query * pitch + 2 * head * Width + 16 * vector;
}

// The keys are the tile's rows and the queries its columns, so neighbouring lanes store neighbouring scores.
template <class G, class T, int Width>
DEVICE void score_on_matrix_unit(const ScoreArgs& args, const QueryRun& run, uint32_t first_block) {
  using Tile = MatrixTile<G>;
  constexpr int kKeyTiles = score_wave_keys(G::kSimd, Width) / Tile::kSize;
  constexpr int kSteps = Width / Tile::kDepth;
  const auto block_of = [&](int t, int r) INLINE_LAMBDA { return first_block + t * Tile::kSize + Tile::row(r); };
  const auto vector_of = [](int step, int v)
                             INLINE_LAMBDA { return (step * Tile::kGroups + Tile::group()) * Tile::kVectors + v; };

  const char* rows[kKeyTiles][Tile::kRows];
  unrolled<kKeyTiles, Tile::kRows>([&](int t, int r) INLINE_LAMBDA { rows[t][r] = run.key(args, block_of(t, r)); });
  typename Tile::Operand keys[kKeyTiles][kSteps];
  unrolled<kKeyTiles, Tile::kRows>([&](int t, int r) INLINE_LAMBDA {
    unrolled<kSteps, Tile::kVectors>([&](int step, int v) INLINE_LAMBDA {
      keys[t][step].vector[r][v] = key_vector(args, rows[t][r], vector_of(step, v));
    });
  });

  typename Tile::Acc scores[kKeyTiles] = {};
  NO_UNROLL
  for (uint32_t head = 0; head < args.heads.value; ++head) {
    typename Tile::Acc products[kKeyTiles] = {};
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      typename Tile::Operand queries;
      unrolled<Tile::kRows, Tile::kVectors>([&](int r, int v) INLINE_LAMBDA {
        const int query = min_of(Tile::row(r), run.end - 1);
        queries.vector[r][v] = load<Bytes16>(staged_vector<G, Width>(args, query, head, vector_of(step, v)));
      });
      UNROLL
      for (int t = 0; t < kKeyTiles; ++t) {
        Tile::template multiply_add<T>(products[t], keys[t][step], queries);
      }
    }
    UNROLL
    for (int t = 0; t < kKeyTiles; ++t) {
      unrolled<Tile::kRows, Tile::kCols>(
          [&](int r, int c) INLINE_LAMBDA { scores[t].at[r][c] += maximum(products[t].at[r][c], 0.0f); });
    }
  }
  UNROLL
  for (int t = 0; t < kKeyTiles; ++t) {
    unrolled<Tile::kRows, Tile::kCols>(
        [&](int r, int c) INLINE_LAMBDA { run.write(args, Tile::col(c), block_of(t, r), scores[t].at[r][c]); });
  }
}

// Neighbouring lanes split the elements of four keys, so each read of LDS serves four products.
template <class G, class T, int Width>
DEVICE void score_on_vector_unit(const ScoreArgs& args, const QueryRun& run, uint32_t first_block) {
  constexpr int kKeys = 4;
  constexpr int kLanes = kKeys * G::kWave / score_wave_keys(G::kSimd, Width);
  constexpr int kSteps = Width / 8 / kLanes;
  const int part = lane_index<G>() % kLanes;
  const uint32_t first_key = first_block + lane_index<G>() / kLanes * kKeys;
  const char* rows[kKeys];
  UNROLL
  for (int r = 0; r < kKeys; ++r) {
    rows[r] = run.key(args, first_key + r);
  }
  Bytes16 keys[kSteps][kKeys];
  unrolled<kSteps, kKeys>([&](int step, int r)
                              INLINE_LAMBDA { keys[step][r] = key_vector(args, rows[r], step * kLanes + part); });

  NO_UNROLL
  for (int query = run.first; query < run.end; ++query) {
    float score = 0.0f;
    NO_UNROLL
    for (uint32_t head = 0; head < args.heads.value; ++head) {
      float parts[1][kKeys] = {};
      UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const Bytes16 q[] = {load<Bytes16>(staged_vector<G, Width>(args, query, head, step * kLanes + part))};
        add_products<T>(parts, keys[step], q);
      }
      float own = 0.0f;
      UNROLL
      for (int r = 0; r < kKeys; ++r) {
        const float product = sum_over_lanes<G, kLanes>(parts[0][r]);
        own = r == part ? product : own;
      }
      score += maximum(own, 0.0f);
    }
    if (part < kKeys) {
      run.write(args, query, first_key + part, score);
    }
  }
}

template <class T, int Width>
struct score_blocks {
  using Args = ScoreArgs;
  static constexpr int kMaxThreads = kScoreMaxThreads;
  static constexpr bool kUsesMatrix = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    constexpr int kWaveKeys = score_wave_keys(G::kSimd, Width);
    const int first = block.index * args.tile_queries;
    const int count = min_of(args.queries - first, args.tile_queries);
    stage<G>(args, args.first_query + first, count);
    block_barrier();

    QueryRun run{.first = 0, .end = 0, .sequence = 0, .blocks = 0, .scores = args.scores + first * args.score_stride};
    NO_UNROLL
    while (run.end < count) {
      advance(args, run, count);
      if (run.blocks <= args.chosen_blocks) {
        continue;
      }
      NO_UNROLL
      for (uint32_t at = (block.split * kScoreWaves + wave_index<G>()) * kWaveKeys; at < run.blocks;
           at += args.splits * kScoreWaves * kWaveKeys) {
        if constexpr (G::kSimd.has_matrix()) {
          score_on_matrix_unit<G, T, Width>(args, run, at);
        } else {
          score_on_vector_unit<G, T, Width>(args, run, at);
        }
      }
    }
  }

 private:
  template <class G>
  static DEVICE void stage(const Args& args, int first, int count) {
    constexpr int kVectors = Width / 8;
    constexpr int kThreads = kScoreWaves * G::kWave;
    // The last wave has the fewest vectors to copy.
    if (const int query = kThreads - 1 - thread_index(); query < count) {
      lds<Seen>()[query] = Seen::by(args.visibility, first + query);
    }
    const uint32_t vector = thread_index() % kVectors;
    for (uint32_t row = thread_index() / kVectors; row < count * args.heads.value; row += kThreads / kVectors) {
      const int query = args.heads.divide(row);
      const int head = row - query * args.heads.value;
      const char* from = args.q.data + (first + query) * args.q.token_stride + head * args.q.head_stride;
      store(staged_vector<G, Width>(args, query, head, vector),
            zeros_unless(vector <= args.last_vector, key_vector(args, from, vector)));
    }
  }

  static DEVICE void advance(const Args& args, QueryRun& run, int count) {
    const Seen* const seen = lds<Seen>();
    run.first = run.end;
    run.sequence = uniform(seen[run.first].sequence);
    uint32_t tokens = 0;
    NO_UNROLL
    for (; run.end < count && uniform(seen[run.end].sequence) == static_cast<int>(run.sequence); ++run.end) {
      tokens = max_of<uint32_t>(tokens, uniform(seen[run.end].tokens));
    }
    run.blocks = args.block_size.divide(tokens);
  }
};

}  // namespace vllm_rocm
