// The two-level block kernels. Each holds a loop for every type, so each kind is compiled in a file of its own.
#pragma once

#include "gemm/format_kernels.h"

namespace vllm_rocm {

template <int... Tile>
struct two_level_dot_gemm : BlockKernel<TwoLevelFormat, void, MainLoop::kDot, Tile...> {};
template <int... Tile>
struct two_level_staged_gemm : BlockKernel<TwoLevelFormat, void, MainLoop::kMatrix, Tile...> {};
template <int... Tile>
struct two_level_prepared_gemm : BlockKernel<TwoLevelFormat, void, MainLoop::kMatrix, Tile...> {};

enum class TwoLevelKind { kDot, kStaged, kPrepared };

constexpr TwoLevelKind kind_of(const GemmTile& tile) {
  return tile.is_dot() ? TwoLevelKind::kDot : tile.stages_x() ? TwoLevelKind::kStaged : TwoLevelKind::kPrepared;
}

template <TwoLevelKind Kind, template <int...> class Kernel>
void launch_kind(const GemmChoice& choice, const Geometry& geometry, const BlockArgs& args, const Queue& queue) {
  with_tile_of<TwoLevelFormat>(choice, [&](auto row) {
    constexpr GemmTile t = TwoLevelFormat::kTiles[decltype(row)::value];
    if constexpr (t.is_block() && kind_of(t) == Kind) {
      launch<Kernel<t.tokens, t.rows, t.span>>(geometry, args, queue);
    } else {
      throw std::logic_error("a plan names a tile of another kind");
    }
  });
}

using BlockLauncher = void(const GemmChoice& choice, const Geometry& geometry, const BlockArgs& args,
                           const Queue& queue);
BlockLauncher launch_two_level_dot, launch_two_level_staged, launch_two_level_prepared;

}  // namespace vllm_rocm
