// A GEMM's prologue supplies X. It is built before the main loop, by every thread, and the main loops read X through it
// alone. Work on X that is done here therefore serves every format and both main loops.
#pragma once

#include "gemm/launch.h"
#include "platform/memory.h"

namespace vllm_rocm {

// X as it lies in memory.
class IdentityPrologue {
 public:
  struct Row {
    const char* data;

    // The vector at byte `offset + immediate`. `immediate` is a constant, which goes into the instruction.
    DEVICE Bytes16 vector(size_t offset, int immediate) const { return load<Bytes16>(data + offset + immediate); }
  };

  DEVICE explicit IdentityPrologue(const GemmArgs& args) : x_(args.x) {}

  DEVICE Row row(uint32_t token, bool pin) const { return {pin_address(x_.data + token * x_.stride, pin)}; }

 private:
  const MatrixView& x_;
};

}  // namespace vllm_rocm
