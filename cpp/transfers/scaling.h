#pragma once

#include <bit>

#include "kernels/kernels.h"
#include "request/request.h"
#include "segment/layout.h"

// Divides an allreduce's scaling between the stage within a node and the one after the network.

namespace shoal {

// Partial sums cross the network in the tensor's own dtype. So that a float16 average does not
// overflow there, they are divided by a power of two, which is exact.
inline int headroom(const Signature& signature, const Geometry& geometry) {
  const bool may_overflow =
      signature.dtype == DType::kFloat16 && signature.op == ReduceOp::kAverage;
  return may_overflow ? static_cast<int>(std::bit_ceil<unsigned>(geometry.job_ranks)) : 1;
}

inline int divisor(const Signature& signature, const Geometry& geometry) {
  return signature.op == ReduceOp::kAverage ? geometry.job_ranks : 1;
}

inline Reduction node_reduction(const Signature& signature, const Geometry& geometry) {
  const bool is_final = !geometry.spans_nodes();
  return {.dtype = signature.dtype,
          .op = signature.op,
          .prescale = signature.prescale,
          .postscale = is_final ? signature.postscale : 1,
          .divisor = is_final ? divisor(signature, geometry) : headroom(signature, geometry),
          .sources = {},
          .outputs = {}};
}

// Applied to the one source that comes back from the network.
inline Reduction final_scaling(const Signature& signature, const Geometry& geometry) {
  return {.dtype = signature.dtype,
          .op = ReduceOp::kSum,
          .prescale = 1,
          .postscale = signature.postscale * headroom(signature, geometry),
          .divisor = divisor(signature, geometry),
          .sources = {},
          .outputs = {}};
}

}  // namespace shoal
