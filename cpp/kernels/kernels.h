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
// cut up or on the instruction set. Any output may be one of the sources.
struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;  // kAverage adds; the caller gives the divisor.
  double prescale = 1;
  double postscale = 1;
  int divisor = 1;
  std::span<const std::byte* const> sources;
  std::span<std::byte* const> outputs;  // Each gets the result.
  size_t bytes = 0;
  std::span<const double> weights{};  // Only for `mix`.
};

// Moves what is in `buffer` to `outgoing`, and `incoming` to `buffer`, in one pass. No two overlap.
struct Exchange {
  std::byte* outgoing = nullptr;
  std::byte* buffer = nullptr;
  const std::byte* incoming = nullptr;
  size_t bytes = 0;
};

struct Kernels {
  std::string_view name;
  void (*reduce)(const Reduction&);
  // output = the sum of weight * source, for dtypes that `can_mix`. If k weights are all 1/k, it
  // adds first and divides once. Integers are truncated toward zero at the end.
  void (*mix)(const Reduction&);
  void (*exchange)(const Exchange&);
};

// What this processor can run, fastest first.
const std::vector<Kernels>& available_kernels();

inline const Kernels& kernels() {
  static const Kernels fastest = available_kernels().front();
  return fastest;
}

}  // namespace shoal
