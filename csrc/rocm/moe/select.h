// Chooses each token's experts. A workgroup has one token, and a thread one expert.
//
// An expert's rank is the number of experts that beat it, so the ranks are distinct whatever the logits hold. Experts
// are ranked within their wave first, and only the best of each wave meet the others.
#pragma once

#include "moe/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct select_experts {
  using Args = SelectArgs;
  static constexpr int kMaxThreads = kMaxRoutedExperts;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const float logit = read_float(args.logits, block.index * args.logits_stride + read_at(args), args.dtype);
    choose<G>(args, block.index, logit, bias_of(args));
  }

  // A thread beyond the experts reads the last one's.
  static DEVICE int read_at(const Args& args) { return min_of(thread_index(), args.experts - 1); }
  static DEVICE float bias_of(const Args& args) {
    return args.bias ? read_float(args.bias, read_at(args), args.bias_dtype) : 0.0f;
  }

  template <class G>
  static DEVICE void choose(const Args& args, uint32_t token, float logit, float bias) {
    const int expert = thread_index();
    const bool exists = expert < args.experts;
    const float score = args.uses_sigmoid ? times_sigmoid(1.0f, logit) : softmax<G>(args, logit, exists);

    // The logits keep an order that the scores can round away.
    const float merit = args.bias || args.groups > 1 ? score + bias : logit;
    const bool is_dropped = args.groups > 1 && !is_group_kept(args, merit, read_at(args));
    const int rank = rank_among_all<G>(args, !exists ? kAbsent : is_dropped ? kDropped : key_of(merit));

    float* chosen = first_buffer<float>();
    if (rank < args.top_k) {
      chosen[rank] = score;
    }
    block_barrier();
    if (rank < args.top_k) {
      float total = 0.0f;
      for (int other = 0; other < args.top_k; ++other) {
        total += chosen[other];
      }
      const int64_t at = int64_t{token} * args.top_k + rank;
      const float own = args.expert_scales ? read_float(args.expert_scales, expert, args.scales_dtype) : 1.0f;
      args.weights[at] = score * (args.renormalizes ? fast_reciprocal(total + 1e-20f) : 1.0f) * args.scale * own;
      args.ids[at] = expert;
    }
  }

 private:
  // These lie below the key of every number.
  static constexpr uint32_t kAbsent = 0;
  static constexpr uint32_t kDropped = 1;
  static constexpr uint32_t kNan = 2;

  static constexpr float kLowest = -3.4028234e38f;

  // The steps use two buffers in turn, so that one barrier serves each.
  template <class T>
  static DEVICE T* first_buffer() {
    return lds<T>();
  }
  template <class T>
  static DEVICE T* second_buffer(const Args& args) {
    return reinterpret_cast<T*>(lds<uint32_t>() + args.threads);
  }

  // Keys have the order of their floats, and the two zeros have one key.
  static DEVICE uint32_t key_of(float value) {
    const uint32_t bits = value == 0.0f ? 0 : bit_cast<uint32_t>(value);
    return value != value ? kNan : bits >> 31 ? ~bits : bits | 1u << 31;
  }

  // Of equal keys, the earlier wins by one. No key is so large that this overflows.
  static DEVICE int rank_of(uint32_t key, int place, const uint32_t* keys, int count) {
    int rank = 0;
    for (int other = 0; other < count; ++other) {
      rank += keys[other] + (static_cast<uint32_t>(other - place) >> 31) > key;
    }
    return rank;
  }

  static DEVICE float exponential(float x) { return fast_exp2(1.4426950408889634f * x); }

  template <class G>
  static DEVICE float softmax(const Args& args, float logit, bool exists) {
    const float wave_max = maximum(max_over_lanes<G>(logit), kLowest);
    const float wave_sum = sum_over_lanes<G>(exists ? exponential(logit - wave_max) : 0.0f);
    Float2* waves = second_buffer<Float2>(args);
    if (lane_index<G>() == 0) {
      waves[wave_index<G>()] = {wave_max, wave_sum};
    }
    block_barrier();
    const bool has_wave = lane_index<G>() * G::kWave < args.threads;
    const Float2 wave = has_wave ? waves[lane_index<G>()] : Float2{kLowest, 0.0f};
    const float row_max = max_over_lanes<G>(wave.low);
    const float row_sum = sum_over_lanes<G>(wave.high * exponential(wave.low - row_max));
    return exponential(logit - row_max) * fast_reciprocal(row_sum);
  }

  // A group's merit is the sum of its two best.
  static DEVICE bool is_group_kept(const Args& args, float merit, int expert) {
    const uint32_t size = args.experts / static_cast<uint32_t>(args.groups);
    float* merits = first_buffer<float>();
    uint32_t* keys = second_buffer<uint32_t>(args);
    merits[thread_index()] = merit;
    block_barrier();
    if (const int group = thread_index(); group < args.groups) {
      float best = -__builtin_inff();
      float second = best;
      for (uint32_t member = 0; member < size; ++member) {
        const float value = merits[group * size + member];
        second = value > best ? best : maximum(second, value);
        best = maximum(best, value);
      }
      keys[group] = key_of(size > 1 ? best + second : best);
    }
    block_barrier();
    const int group = expert / size;
    return rank_of(keys[group], group, keys, args.groups) < args.top_groups;
  }

  // It is exact below top_k.
  template <class G>
  static DEVICE int rank_among_all(const Args& args, uint32_t key) {
    uint32_t* keys = first_buffer<uint32_t>();
    uint32_t* finalists = second_buffer<uint32_t>(args);
    keys[thread_index()] = key;
    block_barrier();
    const int wave = wave_index<G>();
    const int waves = args.threads / G::kWave;
    const int rounds = min_of(args.top_k, G::kWave);
    const int rank_in_wave = rank_of(key, lane_index<G>(), keys + wave * G::kWave, G::kWave);
    if (rank_in_wave < rounds) {
      finalists[rank_in_wave * waves + wave] = key;
    }
    block_barrier();

    // In round i, an expert meets the i-th best of every wave. If it loses to none, it loses in no later round either.
    int rank = rank_in_wave < rounds ? 0 : args.top_k;
    for (int round = 0; round < rounds && rank < args.top_k; ++round) {
      // Ties go to the earlier waves, and to its own wave's finalist if that one ranks above it.
      const int tie_winners = wave + (round < rank_in_wave);
      const int losses = rank_of(key, tie_winners, finalists + round * waves, waves);
      if (losses == 0) {
        break;
      }
      rank += losses;
    }
    return rank;
  }
};

}  // namespace vllm_rocm
