// From a plan's row of kGemmTiles to its kernel.
#pragma once

#include "gemm/launch.h"
#include "platform/launch.h"

namespace vllm_rocm {

enum class TileKind { kSkinny, kNormed, kTiled, kSkinnyExperts, kTiledExperts };

constexpr bool has_kernel(const GemmTile& tile, TileKind kind, DType dtype) {
  if (kind == TileKind::kNormed) {
    return tile.has(kNormed) && is_half(dtype);
  }
  if (kind == TileKind::kSkinnyExperts || kind == TileKind::kTiledExperts) {
    return tile.has(kExperts) && tile.is_tiled() == (kind == TileKind::kTiledExperts) && is_half(dtype);
  }
  return tile.is_tiled() == (kind == TileKind::kTiled) && tile.takes(dtype);
}

// Launches the kernel for the plan's tile. `ByLoop` are the format's kernels of this kind, in the order of MainLoop.
// They are instantiated for every tile of `Entry` and every dtype that the row takes, and for nothing else.
template <class Entry, TileKind Kind, template <class, int...> class... ByLoop, class Plan, class Args>
void launch_tile(const Plan& plan, DType dtype, const Args& args, const Queue& queue) {
  with_index<std::size(kGemmTiles)>(plan.choice.tile, [&](auto row) {
    constexpr GemmTile t = kGemmTiles[decltype(row)::value];
    if constexpr (t.format == Entry::kTraits && has_kernel(t, Kind, DType::kF16)) {
      with_index<std::size(kGemmDtypes)>(index_of(kGemmDtypes, dtype), [&](auto type) {
        constexpr GemmTile t = kGemmTiles[decltype(row)::value];
        constexpr DType kDtype = kGemmDtypes[decltype(type)::value];
        using T = TypeOf<kDtype>;
        [[maybe_unused]] constexpr size_t kLoop = static_cast<size_t>(t.loop);
        if constexpr (!has_kernel(t, Kind, kDtype)) {
          throw std::logic_error("a plan names a tile that has no kernel for its dtype");
        } else if constexpr (t.is_tiled()) {
          using Kernels = std::tuple<ByLoop<T, t.tokens, t.rows>...>;
          launch<std::tuple_element_t<t.loop == MainLoop::kDotTiled, Kernels>>(plan.geometry, args, queue);
        } else if constexpr (t.format.has_groups) {
          using Kernels = std::tuple<ByLoop<T, t.tokens, t.rows, t.depth, t.words>...>;
          launch<std::tuple_element_t<kLoop, Kernels>>(plan.geometry, args, queue);
        } else {
          using Kernels = std::tuple<ByLoop<T, t.tokens, t.rows, t.depth>...>;
          launch<std::tuple_element_t<kLoop, Kernels>>(plan.geometry, args, queue);
        }
      });
    } else {
      throw std::logic_error("a plan names a tile of another format or kind");
    }
  });
}

// The tiled loops round a quantized weight from fp16, whatever the tokens' type.
template <class Entry, class T>
using TiledReader = typename Entry::template Reader<std::conditional_t<Entry::kTraits.has_groups, f16, T>, 4>;

}  // namespace vllm_rocm

// Declares a kernel template under its own name. The arguments after `Entry` go to `Kernel` before those of the tile.
#define VLLM_ROCM_NAME_KERNEL(name, Kernel, Entry, ...) \
  template <class T, int... Tile>                       \
  struct name : Kernel<Entry, T, __VA_ARGS__, Tile...> {};
