#pragma once

#include <cstdint>
#include <vector>

#include "segment/segment.h"

// A rank that has called `join` stands in for itself in the requests that the others go on making.

namespace shoal {

// A request that waits for a rank, as one of those who made it described it.
struct MissingContribution {
  Submission submission;
  Digest key;
};

// Those that lack this rank, and whose makers had called `join` fewer than `joins` times.
std::vector<MissingContribution> find_missing_contributions(const Segment& segment, int local_rank,
                                                            uint64_t joins);

// Shows this node's ranks a request of another node's, unless they know of it. For the daemon.
void announce_missing_contribution(const Segment& segment,
                                   const MissingContribution& missing_contribution);

// Makes `request` match the missing contribution. Only an allreduce or a barrier can do without a
// rank's data, so any other kind becomes a mismatch.
void stand_in(Request& request, const MissingContribution& missing_contribution);

}  // namespace shoal
