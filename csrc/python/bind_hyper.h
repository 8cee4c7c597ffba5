// Binds the limits and planners of the hyper-connections and the n-gram layer.
#pragma once

#include "hyper/plan.h"
#include "python/binding.h"

namespace vllm_rocm {

inline const StreamsProblem& plannable(const StreamsProblem& p) {
  require_plannable(streams_unsupported(p), {p.tokens});
  return p;
}

inline void bind_hyper(py::module_& module) {
  py::class_<StreamsProblem>(module, "StreamsProblem").def(py::init<DType, int64_t, int64_t, int64_t>());
  module.def("streams_unsupported", streams_unsupported);
  module.def("stream_norm_launch",
             [](const Arch& arch, const StreamsProblem& p) { return plan_stream_norm(arch, plannable(p)); });
  module.def("ngram_gate_launch",
             [](const Arch& arch, const StreamsProblem& p) { return plan_ngram_gate(arch, plannable(p)); });
  module.def("stream_silu_launch", [](const StreamsProblem& p) { return plan_stream_silu(plannable(p)); });
  module.def("mix_streams_launch",
             [](const Arch& arch, const StreamsProblem& p) { return plan_mix_streams(arch, plannable(p)); });
  module.def("mix_unsupported", mix_unsupported);
  py::class_<ConnectionProblem>(module, "ConnectionProblem")
      .def(py::init<StreamsProblem, GemmProblem, GemmProblem, bool>());
  module.def("connection_unsupported", connection_unsupported);
  module.def("connection_launches", [](const Arch& arch, const ConnectionProblem& p) {
    require_plannable(connection_unsupported(arch, p), {p.streams.tokens});
    const ConnectionPlan plan = plan_connection(arch, p);
    return Launches{plan.down, plan.up};
  });
  py::class_<DilatedConvProblem>(module, "DilatedConvProblem")
      .def(py::init<DType, int64_t, int64_t, int64_t, int64_t, bool>());
  module.def("dilated_conv_unsupported", dilated_conv_unsupported);
  module.def("dilated_conv_launch", [](const DilatedConvProblem& p) {
    require_plannable(dilated_conv_unsupported(p), {p.tokens});
    return plan_dilated_conv(p);
  });
}

}  // namespace vllm_rocm
