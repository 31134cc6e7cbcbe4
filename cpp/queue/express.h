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
// Each rank writes its request into a cell, and counts itself in. If all have come
// within a few microseconds, and with the same request, each computes the result from the cells.
// Otherwise nothing has happened, and every rank goes on to the queue, which has all the waiting
// and all the errors. The one counter decides: a rank can count itself out only while another is
// missing.
//
// Use it from one thread at a time.
class Express {
 public:
  // A poll takes some tens of nanoseconds. The caller may hold the GIL meanwhile, and the time does
  // not count as waiting, so it must stay short.
  static constexpr uint64_t kPolls = 512;

  Express(const Segment& segment, int local_rank, uint64_t polls = kPolls);

  [[nodiscard]] bool takes(const Request& request) const;
  // For a request that it takes, and that has its key. True if it is finished. An alltoall or
  // reducescatter must have equal parts, for ranks whose local and global orders agree.
  bool run(Request& request);

 private:
  [[nodiscard]] bool is_pair() const { return parts_.size() == 2; }
  [[nodiscard]] ExpressCell& cell(size_t rank, uint64_t round) const;
  [[nodiscard]] size_t post(const Request& request, uint64_t fingerprint) const;
  [[nodiscard]] bool all_arrive(uint64_t everyone) const;
  bool find_parts(const Request& request, uint64_t fingerprint);
  void reduce(Request& request) const;
  void concatenate(Request& request) const;

  const Segment& segment_;
  const size_t local_rank_;
  const uint64_t polls_;
  const bool is_open_;
  uint64_t rounds_ = 0;
  std::vector<const std::byte*> parts_;  // What each rank has brought for this one.
};

}  // namespace shoal
