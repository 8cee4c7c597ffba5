// What every GEMM kernel has in common: which part of the product a wave takes, and how the parts become Y.
#pragma once

#include "platform/memory.h"
#include "platform/numerics.h"
#include "platform/wave.h"
#include "skinny_gemms.h"

namespace vllm_rocm {

// The one place where a GEMM rounds.
DEVICE void store_result(const GemmOutput& out, int token, int row, float sum) {
  if (out.scale_a) sum = sum * *out.scale_a * *out.scale_b;
  const Bias& bias = out.bias;
  if (bias.data) {
    const unsigned t = token, j = row;
    const int64_t at = (bias.rows == 1 ? 0 : t % bias.rows) * bias.row_stride +
                       (row < bias.cols ? j : j % bias.cols) * bias.col_stride;
    sum += widen_half(bias.data[at], out.dtype);
  }
  out.y[token * out.y_stride + row] = narrow_half(sum, out.dtype);
}

template <class G, int Tokens, int TileRows, int MaxThreads>
class GemmShare {
 public:
  // Whether the tile has registers to spare for the address of each row.
  static constexpr bool kSettles = Tokens * TileRows <= 256 || (Tokens == 32 && TileRows == 16);

  DEVICE GemmShare(const GemmArgs& args, Block block) : args_(args), slice_(block.slice) {
    const GemmChoice& choice = args.choice;
    const int wave = wave_index<G>();
    // Neighbouring teams take the same rows for other tokens, so that W is still in the cache.
    const uint32_t team = (block.index << choice.teams_log2) + (wave >> choice.k_waves_log2);
    token_ = (team & ((1 << args.token_tiles_log2) - 1)) * Tokens;
    row_ = (team >> args.token_tiles_log2) * TileRows;
    first_round_ = (block.slice << choice.k_waves_log2) + (wave & ((1 << choice.k_waves_log2) - 1));
    stride_log2_ = choice.k_waves_log2 + choice.slices_log2;
    partial_ = lds<float>() + wave * kWaveFloats;
  }

  // Past the edge of Y a tile repeats the last row or token. That costs less than a branch around each load.
  DEVICE uint32_t row(int r) const { return smaller(row_ + r, args_.out.m - 1); }
  DEVICE uint32_t token(int t) const { return smaller(token_ + t, args_.out.n - 1); }
  DEVICE const char* w_row(int r) const { return settled(args_.w.data + row(r) * args_.w.stride, kSettles); }
  DEVICE const char* x_row(int t) const { return settled(args_.x.data + token(t) * args_.x.stride, kSettles); }

  // Waves take the rounds of k in turn, so that together they read adjacent bytes.
  DEVICE uint32_t round(int mine) const { return first_round_ + (mine << stride_log2_); }
  DEVICE int my_rounds(uint32_t row_length, uint32_t round_length) const {
    const int last = token_ < args_.out.n ? static_cast<int>((row_length + round_length - 1) / round_length) - 1 : -1;
    return ((last - first_round_) >> stride_log2_) + 1;
  }

  // A matrix tile has 16 columns even when there are fewer tokens.
  DEVICE void put(int t, int r, float sum) const {
    if (Tokens >= 16 || t < Tokens) partial_[t * kPitch + r] = sum;
  }

  // Adds up what the team's waves have put, in a fixed order.
  DEVICE void finish() const {
    block_barrier();
    const GemmOutput& out = args_.out;
    const int k_waves = 1 << args_.choice.k_waves_log2, team_threads = k_waves * G::kWave;
    const float* team = lds<float>() + (wave_index<G>() & -k_waves) * kWaveFloats;
    NO_UNROLL
    for (unsigned i = thread_index() & (team_threads - 1); i < Tokens * TileRows; i += team_threads) {
      const int t = i / TileRows, r = i % TileRows;
      if (token_ + t >= out.n || row_ + r >= out.m) continue;
      const float* part = team + t * kPitch + r;
      const float sum = add_waves<1>(part[0], part, k_waves);
      if (out.partials) {
        out.partials[(int64_t{slice_} * out.n + token_ + t) * out.m + row_ + r] = sum;
      } else {
        store_result(out, token_ + t, row_ + r, sum);
      }
    }
  }

 private:
  static constexpr int kPitch = partial_pitch(TileRows);
  static constexpr int kWaveFloats = Tokens * kPitch;

  // Adds waves `Done` and up. Their count is a power of two, so one test serves each doubling.
  template <int Done>
  static DEVICE float add_waves(float sum, const float* part, int k_waves) {
    if constexpr (Done < MaxThreads / G::kWave) {
      if (Done >= k_waves) return sum;
      UNROLL
      for (int wave = Done; wave < 2 * Done; ++wave) sum += part[wave * kWaveFloats];
      return add_waves<2 * Done>(sum, part, k_waves);
    } else {
      return sum;
    }
  }

  const GemmArgs& args_;
  int slice_, token_, row_, first_round_, stride_log2_;
  float* partial_;
};

}  // namespace vllm_rocm
