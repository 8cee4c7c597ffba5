// X for several tokens on the matrix unit. A group's scale times its code needs fp16, so a launch before the product
// writes X as x_block.h has it. Otherwise every workgroup would convert all of X for its own few rows.
#pragma once

#include "gemm/block/x_direct.h"
#include "gemm/two_level/x_block.h"

namespace vllm_rocm {

// A thread has one vector, and a workgroup some steps of one token. Past the end of k it writes zeros.
struct prepare_x {
  using Args = PrepareArgs;
  static constexpr int kMaxThreads = kPrepareThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const uint32_t token = args.token_blocks.divide(block.index);
    const uint32_t vector = (block.index - token * args.token_blocks.value) * kPrepareThreads + thread_index();
    if (vector / kStepVectors >= args.steps) {
      return;
    }
    const char* from = args.x.data + token * args.x.stride + 16 * size_t{min_of(vector, args.vectors - 1)};
    const Bytes16 stored = zeros_unless(vector < args.vectors, load<Bytes16>(from));
    const auto x = Elements<float, 8>::from([&](int i) INLINE_LAMBDA {
      const Float2 pair = widen_half_pair(stored.word[i / 2], args.dtype);
      return i % 2 ? pair.high : pair.low;
    });
    char* const to = args.out + (size_t{token} * args.steps + vector / kStepVectors) * (16 * kPreparedVectors);
    store_x_block<G, XSums::kHalves>(to, fit_to_f16<G>(x));
  }
};

template <class G, int Tokens, int Depth>
class XPrepared : public XDirect<G, f16, Tokens, Depth, ChunkOrder<G::kSimd.k_groups>, kPreparedVectors> {
  using Tile = MatrixTile<G>;
  using Base = XDirect<G, f16, Tokens, Depth, ChunkOrder<Tile::kGroups>, kPreparedVectors>;
  static constexpr int kTokenTiles = (Tokens + 15) / 16;
  static_assert(kPreparedSteps % Depth == 0);

 public:
  template <class XRow>
  DEVICE XPrepared(const BlockArgs& args, char* lds, const XRow& x_row) : Base(args, lds, x_row) {}

  DEVICE void fetch_after_weights(uint32_t iteration, bool) { Base::fetch_after_weights(iteration, false); }

  template <XSums>
  DEVICE void arrive(bool) {}

  // The vector that follows the values of each of the lane's chunks, in step d of the tokens from 16 i.
  DEVICE typename Tile::Operand extras(int d, int i) const { return Base::read(d, 4, i, false); }

  // That of the token in the lane's column c. A lane has loaded those of its rows.
  static DEVICE float factor(const typename Tile::Operand& extras, int c) {
    const uint32_t own = extras.vector[c * Tile::kRows / Tile::kCols][0].word[2];
    return bit_cast<float>(from_lane<G>(own, Tile::lane_of_row(Tile::col(c))));
  }
};

}  // namespace vllm_rocm
