// The software pipeline of both main loops.
#pragma once

#include "platform/memory.h"

namespace vllm_rocm {

// Calls consume(fetch(iteration, step, is_tail)) for the `Depth` steps of each iteration. A step's registers are
// refilled as soon as they have been consumed, so that `Depth` fetches stay in flight.
//
// Only the last iteration can run past the end of a row, so it goes first, with `is_tail` true. The loop that follows
// has no branch in it, and a wait there can leave the later loads outstanding.
//
// A prologue in LDS finishes behind the first fetches. It needs every wave, even one without iterations of its own.
template <int Depth, class Prologue, class Fetch, class Consume>
DEVICE void pipeline(int iterations, const Prologue& prologue, Fetch fetch, Consume consume) {
  if (!Prologue::kIsInLds && iterations <= 0) {
    return;
  }
  decltype(fetch(0, 0, true)) steps[Depth];
  if (iterations > 0) {
    UNROLL
    for (int d = 0; d < Depth; ++d) {
      steps[d] = fetch(iterations - 1, d, true);
    }
  }
  prologue.finish();
  if (iterations <= 0) {
    return;
  }
  NO_UNROLL
  for (int iteration = iterations - 2; iteration >= 0; --iteration) {
    UNROLL
    for (int d = 0; d < Depth; ++d) {
      scheduling_barrier();
      consume(steps[d]);
      scheduling_barrier();
      steps[d] = fetch(iteration, d, false);
    }
  }
  UNROLL
  for (int d = 0; d < Depth; ++d) {
    consume(steps[d]);
  }
}

}  // namespace vllm_rocm
