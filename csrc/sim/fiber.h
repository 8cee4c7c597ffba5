// Cooperative threads, one for each lane. ucontext would do, but it makes a system call at every switch.
#pragma once

#include <cstddef>

namespace vllm_rocm::sim {

class Fiber {
 public:
  Fiber() = default;  // Stands for the calling thread until start() gives it a stack.
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // The next switch to this fiber calls `function`, which must never return.
  void start(char* stack, size_t bytes, void (*function)());

  // Suspends this fiber, which is the running one.
  void switch_to(Fiber& next);

  // The first call in a started function.
  static void entered();

 private:
  void* stack_pointer_ = nullptr;
  const void* stack_ = nullptr;  // The bounds are for AddressSanitizer.
  size_t stack_bytes_ = 0;
};

}  // namespace vllm_rocm::sim
