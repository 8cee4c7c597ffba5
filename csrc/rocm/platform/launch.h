// Turns a kernel into a launch. A kernel is a struct with:
//
//   Args                    its plain argument struct
//   kMaxThreads             its launch bound: the constant that its planner sizes blocks by
//   kUsesMatrix             whether it depends on more of the GPU than the wave size
//   kRunsOn<G>              optional: false where no planner picks it, so that no code is generated there
//   kSpendsRegisters        optional: its workgroups are few, so loads must not wait for each other to save registers
//   kResidentWorkgroups     optional: so many must fit on a compute unit
//   kResidentThreads        optional: the same, for a kernel whose workgroups have many sizes
//   blocks_of(args)         optional: its count of workgroups, which spares a read behind long arguments
//   run<G>(args, block)     its body
#pragma once

#include <cstddef>
#include <stdexcept>
#include <utility>

#include "platform/compiler.h"
#include "platform/device.h"
#include "platform/dtype.h"
#include "platform/kernel_list.h"
#include "platform/launch_list.h"
#include "platform/launch_log.h"

namespace vllm_rocm {

// Calls f with `index` as a compile-time constant. That turns a row of a kernel list into template arguments.
template <size_t Count, class F>
void with_index(size_t index, const F& f) {
  if constexpr (Count == 0) {
    throw std::logic_error("a plan names a kernel that is not in its subject's list");
  } else if (index == Count - 1) {
    f(std::integral_constant<size_t, Count - 1>());
  } else {
    with_index<Count - 1>(index, f);
  }
}

template <class Kernel, class G>
constexpr bool runs_on() {
  if constexpr (requires { Kernel::template kRunsOn<G>; }) {
    return Kernel::template kRunsOn<G>;
  } else {
    return true;
  }
}

template <class Kernel, class G>
inline constexpr bool kHasBody = runs_on<Kernel, G>();

// A kernel's own arguments, for after a long loop. LLVM would read them all at the start, and spill scalar registers to
// keep them.
template <class Args>
DEVICE const Args& reread_arguments(const Args& args) {
#if VLLM_ROCM_AMD
  static_cast<void>(args);
  auto segment = __builtin_amdgcn_kernarg_segment_ptr();  // They come first in it.
  asm volatile("" : "+s"(segment));
  return *(const Args*)segment;  // No C++ cast leaves an address space.
#else
  return args;
#endif
}

#if VLLM_ROCM_SIM

template <class Kernel, int Wave, Matrix M>
sim::Body simulated_body() {
  using G = Gpu<Wave, Kernel::kUsesMatrix ? M : Matrix::kNone>;
  if constexpr (kHasBody<Kernel, G>) {
    return [](const void* args, Block block) {
      Kernel::template run<G>(*static_cast<const typename Kernel::Args*>(args), block);
    };
  } else {
    return nullptr;
  }
}

template <class Kernel>
sim::Body simulated_body(const Simd& simd) {
  sim::Body body = nullptr;
  with_index<std::size(kSimds)>(simd_index(simd.wave, simd.matrix), [&](auto i) {
    constexpr Simd kSimd = kSimds[decltype(i)::value];
    body = simulated_body<Kernel, kSimd.wave, kSimd.matrix>();
  });
  return body;
}

#else

using DeviceGpu = Gpu<kDevice.wave, kDevice.matrix>;

#if VLLM_ROCM_NVIDIA
// Zero leaves it to ptxas, which aims for as many as it can.
template <class Kernel>
inline constexpr int kResidentWorkgroups = [] {
  if constexpr (requires { Kernel::kResidentWorkgroups; }) {
    return Kernel::kResidentWorkgroups;
  } else {
    return requires { Kernel::kSpendsRegisters; } ? 1 : 0;
  }
}();
template <class Kernel>
inline constexpr int kBoundThreads = [] {
  if constexpr (requires { Kernel::kResidentThreads; }) {
    return Kernel::kResidentThreads;
  } else {
    return Kernel::kMaxThreads;
  }
}();
#define VLLM_ROCM_ENTRY(Kernel) __launch_bounds__(kBoundThreads<Kernel>, kResidentWorkgroups<Kernel>)
#else
#define VLLM_ROCM_ENTRY(Kernel) __attribute__((amdgpu_flat_work_group_size(1, Kernel::kMaxThreads)))
#endif

template <class Kernel>
DEVICE uint32_t blocks_of(const typename Kernel::Args& args, const uint32_t& blocks) {
  if constexpr (requires { Kernel::blocks_of(args); }) {
    return Kernel::blocks_of(args);
  } else {
    return blocks;
  }
}

template <class Kernel>
__global__ VLLM_ROCM_ENTRY(Kernel) void entry(const typename Kernel::Args args, const uint32_t blocks) {
#if VLLM_ROCM_AMD
  const uint32_t x = __builtin_amdgcn_workgroup_id_x();
  const uint32_t y = __builtin_amdgcn_workgroup_id_y();
  const uint32_t z = __builtin_amdgcn_workgroup_id_z();
#else
  const uint32_t x = blockIdx.x;
  const uint32_t y = blockIdx.y;
  const uint32_t z = blockIdx.z;
#endif
  const Block block{z * uint32_t{kMaxGridX} + x, static_cast<int>(y)};
  if constexpr (kHasBody<Kernel, DeviceGpu>) {
    if (block.index < blocks_of<Kernel>(args, blocks)) {
      Kernel::template run<DeviceGpu>(args, block);
    }
  }
}

#endif

template <class Kernel>
void launch(const Geometry& geometry, const typename Kernel::Args& args, const Queue& queue) {
  if (geometry.blocks > kMaxBlocks) {
    throw std::runtime_error(concat("a launch of ", geometry.blocks, " workgroups is too large"));
  }
#if VLLM_ROCM_SIM
  const void* const address = nullptr;
#else
  const void* const address = reinterpret_cast<const void*>(&entry<Kernel>);
#endif
  if (recording_list) {
    const RecordedLaunch::Start start = [](const Geometry& shape, const void* stored, const Queue& where) {
      launch<Kernel>(shape, *static_cast<const typename Kernel::Args*>(stored), where);
    };
    recording_list->emplace_back(typeid(Kernel), start, address, geometry, args, queue);
    return;
  }
  LaunchLog& log = launch_log();
  int lds_written = -1;
  if (log.mode != LogMode::kRecordWithoutRunning) {
#if VLLM_ROCM_SIM
    const sim::Body body = simulated_body<Kernel>(queue.arch);
    lds_written = sim::run({typeid(Kernel), body, &args, Kernel::kMaxThreads, geometry, queue.arch});
#else
    const auto blocks = static_cast<uint32_t>(geometry.blocks);
    const void* arguments[] = {&args, &blocks};
    launch_entry(address, geometry, queue, const_cast<void**>(arguments));
#endif
  }
  if (log.mode != LogMode::kOff) {
    log.add(typeid(Kernel), geometry, lds_written);
  }
}

// Calls f(f16{}) or f(bf16{}).
template <class F>
void with_half_type(DType dtype, const F& f) {
  if (dtype == DType::kF16) {
    f(f16{});
  } else {
    f(bf16{});
  }
}

}  // namespace vllm_rocm
