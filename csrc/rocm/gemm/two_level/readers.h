// A lane's readers in the block GEMM: one for its row of each row tile.
#pragma once

#include "gemm/block/scheduler.h"
#include "gemm/two_level/row.h"

namespace vllm_rocm {

template <class Decoder, int RowTiles>
class TileReaders {
 public:
  DEVICE TileReaders(const BlockArgs& args, const RowRange& range, uint32_t row, uint32_t chunk) {
    const TypeWord type = Decoder::known(range.source.type);
    UNROLL
    for (int i = 0; i < RowTiles; ++i) {
      const RowSource own = range.tile<RowTiles>(args, i);
      any_row_ = TwoLevelRow::of(own.w.data, type, args.vectors, own.first_row, row);
      readers_[i] = {any_row_, chunk, true};
    }
  }

  DEVICE const ChunkReader<Decoder>& operator[](int tile) const { return readers_[tile]; }
  DEVICE uint32_t clamped(uint32_t step) const { return any_row_.clamped(step); }

 private:
  TwoLevelRow any_row_;
  ChunkReader<Decoder> readers_[RowTiles];
};

}  // namespace vllm_rocm
