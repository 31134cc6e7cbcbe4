#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "request/request.h"

namespace shoal {

// A large alltoall or reducescatter of the whole job, which rides on its roll call through the
// queue. If every rank's does, their engines move it, and nothing is sent point to point.
struct Deal {
  Signature signature;
  // For each rank.
  std::vector<std::span<const std::byte>> parts;
  std::vector<size_t> rows;
  // Without one, the result goes into the roll call's `gathered`.
  std::optional<std::span<std::byte>> output;
  // Stays false if the ranks' deals do not fit together. The other way then says why.
  bool is_done = false;
};

}  // namespace shoal
