#include "ops/overlap.h"

#include <numeric>
#include <vector>

namespace vllm_rocm {
namespace {

// A tensor's bytes as equal runs.
struct Runs {
  struct Dim {
    int64_t stride, size;
  };
  int64_t start;
  int64_t length;
  std::vector<Dim> dims;  // By rising stride.

  explicit Runs(const Argument& tensor)
      : start(reinterpret_cast<intptr_t>(tensor.data())), length(tensor.element_bytes()) {
    for (int dim = tensor.rank() - 1; dim >= 0; --dim) {
      const Dim next{tensor.stride(dim) * tensor.element_bytes(), tensor.size(dim)};
      if (next.stride == length) {
        length *= next.size;
      } else if (next.size > 1) {
        dims.push_back(next);
      }
    }
    std::sort(dims.begin(), dims.end(), [](Dim a, Dim b) { return a.stride < b.stride; });
  }

  int64_t end() const {
    return std::accumulate(dims.begin(), dims.end(), start + length,
                           [](int64_t sum, Dim dim) { return sum + dim.stride * (dim.size - 1); });
  }

  // The slow way, for layouts that no shortcut settles.
  std::vector<int64_t> sorted_starts() const {
    std::vector<int64_t> starts{start};
    for (const Dim dim : dims) {
      const size_t count = starts.size();
      for (int64_t i = 1; i < dim.size; ++i) {
        for (size_t j = 0; j < count; ++j) starts.push_back(starts[j] + i * dim.stride);
      }
    }
    std::sort(starts.begin(), starts.end());
    return starts;
  }
};

bool overlaps_itself(const Runs& runs) {
  int64_t extent = runs.length;
  for (const Runs::Dim dim : runs.dims) {
    if (dim.stride < runs.length) return true;
    if (dim.stride < extent) {
      const std::vector<int64_t> starts = runs.sorted_starts();
      const auto touch = [&](int64_t a, int64_t b) { return b - a < runs.length; };
      return std::adjacent_find(starts.begin(), starts.end(), touch) != starts.end();
    }
    extent += dim.stride * (dim.size - 1);
  }
  return false;
}

// Whether the two keep to different parts of every `period` bytes.
bool apart_within(int64_t period, const Runs& a, const Runs& b) {
  const auto span = [&](const Runs& runs) {
    int64_t bytes = runs.length;
    for (const Runs::Dim dim : runs.dims) bytes += dim.stride % period * (dim.size - 1);
    return bytes;
  };
  const int64_t gap = ((b.start - a.start) % period + period) % period;
  return gap >= span(a) && gap + span(b) <= period;
}

bool overlap(const Runs& a, const Runs& b) {
  if (a.end() <= b.start || b.end() <= a.start) return false;
  for (const Runs::Dim dim : a.dims) {
    if (dim.stride && apart_within(dim.stride, a, b)) return false;
  }
  int64_t period = 0;
  for (const Runs* runs : {&a, &b}) {
    for (const Runs::Dim dim : runs->dims) period = std::gcd(period, dim.stride);
  }
  if (period && apart_within(period, a, b)) return false;
  const std::vector<int64_t> starts = a.sorted_starts();
  for (const int64_t start : b.sorted_starts()) {
    const auto first_to_end_after = std::upper_bound(starts.begin(), starts.end(), start - a.length);
    if (first_to_end_after != starts.end() && *first_to_end_after < start + b.length) return true;
  }
  return false;
}

bool same_elements(const Argument& a, const Argument& b) {
  if (a.data() != b.data() || a.rank() != b.rank() || a.element_bytes() != b.element_bytes()) return false;
  for (int dim = 0; dim < a.rank(); ++dim) {
    if (a.size(dim) != b.size(dim) || (a.size(dim) > 1 && a.stride(dim) != b.stride(dim))) return false;
  }
  return true;
}

}  // namespace

void require_no_self_overlap(const Argument& output) {
  if (output.numel() && overlaps_itself(Runs(output))) {
    output.reject("has rows that overlap each other; it takes a tensor that can be written");
  }
}

void require_disjoint(const Argument& output, const Argument& other) {
  if (output.numel() && other.numel() && overlap(Runs(output), Runs(other))) {
    output.reject("overlaps ", other.name(), "; it takes memory of its own");
  }
}

void require_disjoint_or_same(const Argument& output, const Argument& other) {
  if (output.numel() && other.numel() && !same_elements(output, other) && overlap(Runs(output), Runs(other))) {
    output.reject("partly overlaps ", other.name(), "; it takes the same elements or none of them");
  }
}

}  // namespace vllm_rocm
