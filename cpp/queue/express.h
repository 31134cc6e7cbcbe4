#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "request/request.h"
#include "segment/segment.h"

namespace shoal {

// A short cut for a small blocking request that all ranks of a one-node job make at the same
// moment. It takes one exchange between the cores, where matching and ordering take a dozen.
//
// Each rank writes its request into a cell of its own, and counts itself in. If all have come
// within a few microseconds, and with the same request, each computes the result from the cells.
// Otherwise nothing has happened, and every rank goes on to the queue, which has all the waiting
// and all the errors. The one counter decides: a rank can count itself out only while another is
// missing.
//
// Use it from one thread at a time.
class Express {
 public:
  Express(const Segment& segment, int local_rank);

  [[nodiscard]] bool takes(const Request& request) const;
  // For a request that it takes, and that has its key. True if it is finished. An alltoall or
  // reducescatter must have equal parts, for ranks whose local and global orders agree.
  bool run(Request& request);

 private:
  [[nodiscard]] bool all_arrive(uint64_t everyone) const;
  [[nodiscard]] const ExpressCell& cell(size_t rank) const {
    return segment_.rank_table()[rank].express[rounds_ % 2];
  }
  void reduce(Request& request, size_t offset, size_t bytes);
  void share(Request& request) const;

  const Segment& segment_;
  const int local_rank_;
  const bool is_open_;
  uint64_t rounds_ = 0;
  std::vector<const std::byte*> sources_;
};

}  // namespace shoal
