// Binds the limits and planners of the indexers and of attention over a list.
#pragma once

#include "python/binding.h"
#include "sparse/plan.h"

namespace vllm_rocm {

inline void bind_sparse(py::module_& module) {
  py::class_<IndexerProblem>(module, "IndexerProblem").def(py::init<DType, int64_t, int64_t, int64_t, int64_t>());
  module.def("indexer_unsupported", indexer_unsupported);
  module.def("indexer_launch", plan_indexer);

  py::class_<PrepareProblem>(module, "PrepareProblem").def(py::init<IndexerProblem, int64_t, int64_t, int64_t>());
  module.def("prepare_unsupported", prepare_unsupported);
  module.def("prepare_launch", plan_prepare);

  module.def("most_seen_tokens", most_seen_tokens);
  py::class_<TopProblem>(module, "TopProblem").def(py::init<int64_t, int64_t, int64_t, int64_t>());
  module.def("top_unsupported", top_unsupported);
  module.def("top_launch", [](const Arch& arch, const TopProblem& p) {
    require_plannable(top_unsupported(p), {p.queries});
    return plan_top(arch, p);
  });

  py::class_<SelectionProblem>(module, "SelectionProblem")
      .def(py::init<TopProblem, DType, DType, int64_t, int64_t, int>());
  module.def("selection_unsupported", selection_unsupported);
  module.def("selection_launches", [](const Arch& arch, const SelectionProblem& p, int64_t sequences) {
    require_plannable(selection_unsupported(p), {p.top.queries});
    Launches launches;
    for (int64_t first = 0; first < p.top.queries;) {
      const SelectionChunk chunk = plan_selection(arch, p, sequences, first);
      if (chunk.scores) {
        launches.push_back(*chunk.scores);
      }
      launches.push_back(chunk.top);
      first += chunk.queries;
    }
    return launches;
  });

  module.def("list_slots_unsupported", list_slots_unsupported);
  module.def("list_slots_launch", plan_list_slots);
}

}  // namespace vllm_rocm
