// Thread positions, the barrier and cross-lane operations. Every lane of a wave must reach each of the last two.
#pragma once

#include "platform/numerics.h"

namespace vllm_rocm {

DEVICE int thread_index() {
#if VLLM_ROCM_AMD
  return static_cast<int>(__builtin_amdgcn_workitem_id_x());
#elif VLLM_ROCM_NVIDIA
  return static_cast<int>(threadIdx.x);
#else
  return sim::thread_index();
#endif
}

template <class G>
DEVICE int lane_index() {
  return thread_index() & (G::kWave - 1);
}

// For a value that is the same in every lane. On AMD, this moves what is derived from it to the scalar unit.
DEVICE int uniform(int value) {
#if VLLM_ROCM_AMD
  return __builtin_amdgcn_readfirstlane(value);
#else
  return value;
#endif
}

template <class G>
DEVICE int wave_index() {
  return uniform(static_cast<unsigned>(thread_index()) / G::kWave);
}

// Orders LDS accesses across the workgroup. Global loads stay in flight across it.
#if VLLM_ROCM_AMD
DEVICE void block_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}
#elif VLLM_ROCM_NVIDIA
DEVICE void block_barrier() { __syncthreads(); }
#else
DEVICE void block_barrier(int line = __builtin_LINE()) { sim::block_barrier(line); }
#endif

#if VLLM_ROCM_AMD
namespace amd {

constexpr int kSwapNeighbours = 0xb1;  // quad_perm:[1,0,3,2]
constexpr int kSwapPairs = 0x4e;       // quad_perm:[2,3,0,1]
constexpr int kRotateRow = 0x120;      // row_ror, plus its distance
constexpr int kRowMirror = 0x140;
constexpr int kRowHalfMirror = 0x141;
constexpr int kBroadcastToNextRow = 0x142;  // row_bcast:15, gfx9 only

template <int Control>
DEVICE float dpp(float value) {
  return bit_cast<float>(__builtin_amdgcn_update_dpp(0, bit_cast<int>(value), Control, 0xf, 0xf, true));
}

DEVICE float read_lane(float value, int lane) {
  return bit_cast<float>(__builtin_amdgcn_readlane(bit_cast<int>(value), lane));
}

// The value of lane ^ 16, on wave32.
template <class V>
DEVICE V other_row(V value) {
  const unsigned bits = bit_cast<unsigned>(value);
  return bit_cast<V>(__builtin_amdgcn_permlanex16(bits, bits, 0x76543210u, 0xfedcba98u, false, false));
}

}  // namespace amd
#endif

// The 32-bit value of any lane.
template <class G, class V>
DEVICE V from_lane(V value, int lane) {
#if VLLM_ROCM_AMD
  return bit_cast<V>(__builtin_amdgcn_ds_bpermute(4 * lane, bit_cast<int>(value)));
#elif VLLM_ROCM_NVIDIA
  return __shfl_sync(~0u, value, lane);
#else
  return bit_cast<V>(sim::from_lane_xor(bit_cast<uint32_t>(value), lane ^ lane_index<G>()));
#endif
}

// The 32-bit value of lane ^ Mask. The mask is one that AMD can do: 1, 2, 7, 16 or 32.
template <class G, int Mask, class V>
DEVICE V from_lane_xor(V value) {
#if VLLM_ROCM_AMD
  static_assert(Mask == 1 || Mask == 2 || Mask == 7 || Mask == 16 || Mask == G::kWave / 2);
  if constexpr (Mask < 16) {
    constexpr int kControl = Mask == 1 ? amd::kSwapNeighbours : Mask == 2 ? amd::kSwapPairs : amd::kRowHalfMirror;
    return bit_cast<V>(amd::dpp<kControl>(bit_cast<float>(value)));
  } else if constexpr (G::kWave == 32) {
    return amd::other_row(value);
  } else {  // gfx9's DPP can't cross a row both ways.
    return from_lane<G>(value, lane_index<G>() ^ Mask);
  }
#elif VLLM_ROCM_NVIDIA
  return __shfl_xor_sync(~0u, value, Mask);
#else
  return bit_cast<V>(sim::from_lane_xor(bit_cast<uint32_t>(value), Mask));
#endif
}

template <class G>
DEVICE bool any_lane(bool condition) {
#if VLLM_ROCM_AMD
  if constexpr (G::kWave == 32) {
    return __builtin_amdgcn_ballot_w32(condition);
  } else {
    return __builtin_amdgcn_ballot_w64(condition);
  }
#elif VLLM_ROCM_NVIDIA
  return __any_sync(~0u, condition);
#else
  return sim::ballot(condition);
#endif
}

// The lanes in which a condition holds.
struct LaneCount {
  uint32_t below;  // This lane.
  uint32_t total;
};

template <class G>
DEVICE LaneCount count_lanes(bool condition) {
#if VLLM_ROCM_AMD
  if constexpr (G::kWave == 32) {
    const uint32_t lanes = __builtin_amdgcn_ballot_w32(condition);
    return {__builtin_amdgcn_mbcnt_lo(lanes, 0), static_cast<uint32_t>(__builtin_popcount(lanes))};
  } else {
    const uint64_t lanes = __builtin_amdgcn_ballot_w64(condition);
    const uint32_t below = __builtin_amdgcn_mbcnt_hi(lanes >> 32, __builtin_amdgcn_mbcnt_lo(lanes, 0));
    return {below, static_cast<uint32_t>(__builtin_popcountll(lanes))};
  }
#elif VLLM_ROCM_NVIDIA
  const uint32_t lanes = __ballot_sync(~0u, condition);
  const uint32_t below = __popc(lanes & ((1u << lane_index<G>()) - 1));
  return {below, static_cast<uint32_t>(__popc(lanes))};
#else
  const uint64_t lanes = sim::ballot(condition);
  const uint32_t below = std::popcount(lanes & ((uint64_t{1} << lane_index<G>()) - 1));
  return {below, static_cast<uint32_t>(std::popcount(lanes))};
#endif
}

// An all-reduce, pairwise, over each aligned group of `lanes` lanes. `lanes` is a power of two, uniform in the wave.
template <class G, int MaxLanes, bool Sums>
DEVICE float reduce_lanes(float value, int lanes) {
  [[maybe_unused]] const auto combine = [](float a, float b) INLINE_LAMBDA { return Sums ? a + b : maximum(a, b); };
#if VLLM_ROCM_AMD
  if (lanes >= 2) {
    value = combine(value, amd::dpp<amd::kSwapNeighbours>(value));
  }
  if (lanes >= 4) {
    value = combine(value, amd::dpp<amd::kSwapPairs>(value));
  }
  if (lanes >= 8) {
    value = combine(value, amd::dpp<amd::kRowHalfMirror>(value));
  }
  if (lanes >= 16) {
    value = combine(value, amd::dpp<amd::kRowMirror>(value));
  }
  if (lanes < 32) {
    return value;
  }
  if constexpr (G::kWave == 32) {
    return combine(value, amd::other_row(value));
  } else {
    value = combine(value, amd::dpp<amd::kBroadcastToNextRow>(value));
    const float low = amd::read_lane(value, 31);
    const float high = amd::read_lane(value, 63);
    if (lanes == 64) {
      return combine(low, high);
    }
    return lane_index<G>() < 32 ? low : high;
  }
#elif VLLM_ROCM_NVIDIA
  UNROLL
  for (int distance = 1; distance < MaxLanes; distance *= 2) {
    const float other = __shfl_xor_sync(~0u, value, distance);  // A select is cheaper than a branch around this.
    value = distance < lanes ? combine(value, other) : value;
  }
  return value;
#else
  return sim::reduce_lanes(value, lanes, Sums);
#endif
}

template <class G, int MaxLanes = G::kWave>
DEVICE float sum_over_lanes(float value, int lanes = MaxLanes) {
  return reduce_lanes<G, MaxLanes, true>(value, lanes);
}

template <class G, int MaxLanes = G::kWave>
DEVICE float max_over_lanes(float value, int lanes = MaxLanes) {
  return reduce_lanes<G, MaxLanes, false>(value, lanes);
}

// An all-reduce over the even lanes of each aligned 16, and another over the odd ones.
template <class G>
DEVICE float sum_over_alternate_lanes(float value) {
#if VLLM_ROCM_AMD
  value += amd::dpp<amd::kSwapPairs>(value);
  value += amd::dpp<amd::kRotateRow + 8>(value);
  return value + amd::dpp<amd::kRotateRow + 4>(value);  // The row's halves are equal by now, so this is lane ^ 4.
#else
  value += from_lane_xor<G, 2>(value);
  value += from_lane_xor<G, 8>(value);
  return value + from_lane_xor<G, 4>(value);
#endif
}

}  // namespace vllm_rocm
