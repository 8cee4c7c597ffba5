// Plans for the block GEMM. A workgroup has one tile, and the choice is that tile and how many waves split its k.
#pragma once

#include "gemm/plan.h"

namespace vllm_rocm {

// The columns that share a scale, as far as the kernels can use that: a step, a chunk or a vector.
int span_of(const GemmProblem& problem);

// The rows of one part of W that a workgroup takes. With a gate, those of the gate.
int block_rows_of(const GemmTile& tile, const GemmProblem& problem);

// The workgroups that one tile of tokens takes, and those that multiply the dense parts.
int64_t row_blocks_of(const GemmTile& tile, const GemmProblem& problem);
int64_t dense_blocks_of(const GemmProblem& problem);

int max_block_waves(const GemmTile& tile, const Arch& arch);

// Empty unless the choice fits. A workgroup has `teams` times its waves.
std::optional<GemmPlan> plan_block(const Arch& arch, const GemmProblem& problem, const GemmChoice& choice,
                                   int teams = 1);

// The rest is in rules.cpp.

// Whether the products of so many tokens are cheapest on a tile that stages X, which can then normalise it too.
bool prefers_staged_x(const Arch& arch, const GemmProblem& problem);

// Every choice worth timing, cheapest first by the cost model. `copies` of the problem share the launch.
std::vector<GemmChoice> block_choices(const Arch& arch, const GemmProblem& problem, int64_t copies = 1, int teams = 1);

}  // namespace vllm_rocm
