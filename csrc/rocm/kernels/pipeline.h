#pragma once

#include "platform/memory.h"

namespace vllm_rocm {

// Calls use(fetch(round, step, checked)) for the `Depth` steps of each round, refilling a step's registers as soon as
// they have been used, so that `Depth` fetches stay in flight.
//
// Only the last round can run past the end of a row, so it goes first, with `checked` true. The loop that follows has
// no branch in it, and a wait there can leave the later loads outstanding.
template <int Depth, class Fetch, class Use>
DEVICE void pipeline(int rounds, Fetch fetch, Use use) {
  if (rounds <= 0) return;
  decltype(fetch(0, 0, true)) steps[Depth];
  UNROLL
  for (int d = 0; d < Depth; ++d) steps[d] = fetch(rounds - 1, d, true);
  NO_UNROLL
  for (int round = rounds - 2; round >= 0; --round) {
    UNROLL
    for (int d = 0; d < Depth; ++d) {
      keep_order();
      use(steps[d]);
      keep_order();
      steps[d] = fetch(round, d, false);
    }
  }
  UNROLL
  for (int d = 0; d < Depth; ++d) use(steps[d]);
}

}  // namespace vllm_rocm
