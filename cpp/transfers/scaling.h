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

// For sources that are the inputs of all the job's ranks.
inline Reduction whole_reduction(const Signature& signature, const Geometry& geometry) {
  return {.dtype = signature.dtype,
          .op = signature.op,
          .prescale = signature.prescale,
          .postscale = signature.postscale,
          .divisor = divisor(signature, geometry),
          .sources = {},
          .outputs = {}};
}

inline Reduction node_reduction(const Signature& signature, const Geometry& geometry) {
  Reduction reduction = whole_reduction(signature, geometry);
  if (geometry.spans_nodes()) {
    reduction.postscale = 1;
    reduction.divisor = headroom(signature, geometry);
  }
  return reduction;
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
