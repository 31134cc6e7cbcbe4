#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/types.h"

namespace shoal {

// output = postscale * op(prescale * source, ...) / divisor, element by element.
//
// Sources combine strictly from first to last, so the result does not depend on how a tensor was
// cut up or on the instruction set. `output` and `mirror` may each be one of the sources.
struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;  // kAverage adds; the caller gives the divisor.
  double prescale = 1;
  double postscale = 1;
  int divisor = 1;
  std::span<const std::byte* const> sources;
  std::byte* output = nullptr;
  std::byte* mirror = nullptr;  // If set, gets the result too.
  size_t bytes = 0;
};

struct Kernels {
  std::string_view name;
  void (*reduce)(const Reduction&);
};

// What this processor can run, fastest first.
const std::vector<Kernels>& available_kernels();

inline void reduce(const Reduction& reduction) {
  static const auto fastest = available_kernels().front().reduce;
  fastest(reduction);
}

}  // namespace shoal
