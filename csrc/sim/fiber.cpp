#include "sim/fiber.h"

#include <algorithm>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define VLLM_ROCM_ASAN 1
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) || VLLM_ROCM_ASAN
#define VLLM_ROCM_ASAN 1
#include <sanitizer/asan_interface.h>
#endif

// Saves the callee-saved registers on this stack, and restores them from the other.
extern "C" void vllm_rocm_switch_stack(void** save, void* restore);

#if defined(__x86_64__)
constexpr int kFrameSlots = 8;  // Six registers, the resume address, and the return address a function expects.
constexpr int kResumeSlot = 6;
asm(R"(
  .pushsection .text
  .globl vllm_rocm_switch_stack
  .hidden vllm_rocm_switch_stack
vllm_rocm_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr int kFrameSlots = 20;
constexpr int kResumeSlot = 11;
asm(R"(
  .pushsection .text
  .balign 4
  .globl vllm_rocm_switch_stack
  .hidden vllm_rocm_switch_stack
vllm_rocm_switch_stack:
  sub sp, sp, #160
  stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]; stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]; ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
  .popsection
)");
#else
#error "The simulator runs on x86-64 and 64-bit Arm."
#endif

namespace vllm_rocm::sim {

#if VLLM_ROCM_ASAN
static thread_local Fiber* just_left = nullptr;
#endif

void Fiber::start(char* stack, size_t bytes, void (*function)()) {
  stack_ = stack;
  stack_bytes_ = bytes;
#if VLLM_ROCM_ASAN
  // The frames of the last run never returned.
  if (char* used = static_cast<char*>(stack_pointer_)) {
    __asan_unpoison_memory_region(used, stack + bytes - used);
  }
#endif
  void** frame = reinterpret_cast<void**>(stack + bytes) - kFrameSlots;
  std::fill_n(frame, kFrameSlots, nullptr);
  frame[kResumeSlot] = reinterpret_cast<void*>(function);
  stack_pointer_ = frame;
}

void Fiber::switch_to(Fiber& next) {
#if VLLM_ROCM_ASAN
  just_left = this;
  __sanitizer_start_switch_fiber(nullptr, next.stack_, next.stack_bytes_);
#endif
  vllm_rocm_switch_stack(&stack_pointer_, next.stack_pointer_);
  entered();
}

void Fiber::entered() {
#if VLLM_ROCM_ASAN
  __sanitizer_finish_switch_fiber(nullptr, &just_left->stack_, &just_left->stack_bytes_);
#endif
}

}  // namespace vllm_rocm::sim
