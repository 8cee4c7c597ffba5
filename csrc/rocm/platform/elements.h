// Typed loads and stores of a few adjacent elements.
#pragma once

#include "platform/memory.h"
#include "platform/numerics.h"

namespace vllm_rocm {

// N adjacent elements as they lie in memory: one, or whole 16-byte vectors. They stay packed until they are used.
template <class T, int N>
struct Elements {
  static constexpr int kPerVector = 16 / sizeof(T);
  static constexpr int kVectors = N / kPerVector;
  Bytes16 vectors[kVectors];

  static DEVICE Elements read(const char* base, uint32_t index) {
    Elements out;
    UNROLL
    for (int i = 0; i < kVectors; ++i) {
      out.vectors[i] = load<Bytes16>(base + size_t{index} * sizeof(T) + 16 * i);
    }
    return out;
  }

  DEVICE void write(char* base, uint32_t index) const {
    UNROLL
    for (int i = 0; i < kVectors; ++i) {
      store(base + size_t{index} * sizeof(T) + 16 * i, vectors[i]);
    }
  }

  DEVICE float operator[](int i) const {
    const uint32_t word = vectors[i / kPerVector].word[i % kPerVector * sizeof(T) / 4];
    if constexpr (sizeof(T) == 4) {
      return bit_cast<float>(word);
    } else {
      return i % 2 ? widen_pair<T>(word).high : widen_pair<T>(word).low;
    }
  }

  // Element i is f(i), rounded.
  template <class F>
  static DEVICE Elements from(F f) {
    Elements out;
    UNROLL
    for (int w = 0; w < 4 * kVectors; ++w) {
      if constexpr (sizeof(T) == 4) {
        out.vectors[w / 4].word[w % 4] = bit_cast<uint32_t>(f(w));
      } else {
        out.vectors[w / 4].word[w % 4] = narrow_pair<T>(f(2 * w), f(2 * w + 1));
      }
    }
    return out;
  }
};

template <class T>
struct Elements<T, 1> {
  T value;

  static DEVICE Elements read(const char* base, uint32_t index) { return {load<T>(base + size_t{index} * sizeof(T))}; }
  DEVICE void write(char* base, uint32_t index) const { store(base + size_t{index} * sizeof(T), value); }
  DEVICE float operator[](int) const { return widen(value); }

  template <class F>
  static DEVICE Elements from(F f) {
    return {narrow<T>(f(0))};
  }
};

// One element of a tensor of fp32, fp16 or bf16, for code outside hot loops.
DEVICE float read_float(const char* base, int64_t index, DType dtype) {
  return dtype == DType::kF32 ? load<float>(base + 4 * index) : widen_half(load<uint16_t>(base + 2 * index), dtype);
}

DEVICE void write_float(char* to, float value, DType dtype) {
  if (dtype == DType::kF32) {
    store(to, value);
  } else {
    store(to, narrow_half(value, dtype));
  }
}

template <class T, int N>
DEVICE float sum_of_squares(const Elements<T, N>& x) {
  float sum = x[0] * x[0];
  UNROLL
  for (int i = 1; i < N; ++i) {
    sum += x[i] * x[i];
  }
  return sum;
}

}  // namespace vllm_rocm
