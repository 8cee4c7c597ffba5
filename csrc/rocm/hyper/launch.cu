#include "hyper/dilated_conv.h"
#include "hyper/down.h"
#include "hyper/mix.h"
#include "hyper/ngram_gate.h"
#include "hyper/streams.h"
#include "hyper/up.h"
#include "platform/launch.h"

namespace vllm_rocm {

template <class Format>
struct HyperKernels;

// These structs give the kernels the names that plans, profilers and the audit show.
#define VLLM_ROCM_HYPER_KERNELS(Format, name, ...)          \
  template <class T, int Span>                              \
  struct hyper_down_##name : HyperDown<Format, T, Span> {}; \
  template <class T, int Span>                              \
  struct hyper_up_##name : HyperUp<Format, T, Span> {};     \
  template <>                                               \
  struct HyperKernels<Format> {                             \
    template <class T, int Span>                            \
    static hyper_down_##name<T, Span> of(const DownArgs&);  \
    template <class T, int Span>                            \
    static hyper_up_##name<T, Span> of(const UpArgs&);      \
  };
VLLM_ROCM_HYPER_KERNELS(DenseFormat, dense, )
VLLM_ROCM_HYPER_KERNELS(TwoLevelFormat, two_level, )
VLLM_ROCM_QUANTIZED_FORMATS(VLLM_ROCM_HYPER_KERNELS)
#undef VLLM_ROCM_HYPER_KERNELS

namespace {

template <class Format, int Span, class Args>
void launch_if_span(const Geometry& geometry, const GemmProblem& product, const Args& args, const Queue& queue) {
  if constexpr (has_hyper_kernels(Format::kTraits, Span)) {
    if (hyper_span_of(product) == Span) {
      with_half_type(product.dtype, [&]<class T>(T) {
        launch<decltype(HyperKernels<Format>::template of<T, Span>(args))>(geometry, args, queue);
      });
    }
  }
}

template <class Args>
void launch_product(const Geometry& geometry, const GemmProblem& product, const Args& args, const Queue& queue) {
  with_format(Formats{}, product.op().format, [&]<class Format>(Format) {
    launch_if_span<Format, kStepColumns>(geometry, product, args, queue);
    launch_if_span<Format, kChunkColumns>(geometry, product, args, queue);
  });
}

}  // namespace

void launch_hyper_down(const Geometry& geometry, const GemmProblem& product, const DownArgs& args, const Queue& queue) {
  launch_product(geometry, product, args, queue);
}

void launch_hyper_up(const Geometry& geometry, const GemmProblem& product, const UpArgs& args, const Queue& queue) {
  launch_product(geometry, product, args, queue);
}

void launch_stream_norm(const Geometry& geometry, DType dtype, const StreamNormArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) { launch<stream_norm<T>>(geometry, args, queue); });
}

void launch_stream_silu(const Geometry& geometry, DType dtype, const SiluArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) { launch<stream_silu<T>>(geometry, args, queue); });
}

void launch_mix_streams(const Geometry& geometry, DType dtype, const MixArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) { launch<mix_streams<T>>(geometry, args, queue); });
}

void launch_ngram_gate(const Geometry& geometry, DType dtype, const NgramGateArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) { launch<ngram_gate<T>>(geometry, args, queue); });
}

void launch_dilated_conv(const Geometry& geometry, DType dtype, const DilatedConvArgs& args, const Queue& queue) {
  with_half_type(dtype, [&]<class T>(T) { launch<dilated_conv<T>>(geometry, args, queue); });
}

}  // namespace vllm_rocm
