#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "request/request.h"

namespace shoal {

// Makes a scaled allreduce of narrow integers run on a 64-bit copy. Within a node the kernels widen
// by themselves, but partial sums that cross the network would wrap around before being scaled.
class Widening {
 public:
  static bool is_needed(const Signature& signature);

  // Points the request at the copy.
  explicit Widening(Request& request);

  // Narrows the result into the request's original output.
  void write_back() const;

 private:
  DType dtype_;
  std::byte* output_;
  std::vector<int64_t> values_;
};

}  // namespace shoal
