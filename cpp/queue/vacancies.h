#pragma once

#include <cstdint>
#include <vector>

#include "segment/segment.h"

// A rank that has called `join` stands in for itself in the requests that the others go on making.

namespace shoal {

// A request that waits for a rank, as one of those who made it described it.
struct Vacancy {
  Submission submission;
  Digest key;
};

// Those that lack this rank, and whose makers had called `join` fewer than `joins` times.
std::vector<Vacancy> find_vacancies(const Segment& segment, int local_rank, uint64_t joins);

// Shows this node's ranks a request of another node's, unless they know of it. For the daemon.
void open_vacancy(const Segment& segment, const Vacancy& vacancy);

// Makes `request` match the vacancy. Only an allreduce or a barrier can do without a rank's data,
// so any other kind becomes a mismatch.
void stand_in(Request& request, const Vacancy& vacancy);

}  // namespace shoal
