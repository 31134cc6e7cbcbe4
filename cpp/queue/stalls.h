#pragma once

#include <string>
#include <vector>

#include "segment/segment.h"

namespace shoal {

// Something that cannot go on until certain ranks act.
struct Stall {
  // Stays the same for as long as this stall lasts, and differs for the next one.
  uint64_t identity = 0;
  Digest key;  // Of the request, if it is one.
  std::string what;
  std::vector<int> missing_ranks;
};

// What the node waits for at this moment. The daemon compares successive answers to find stalls,
// so workers spend nothing on it and need not be running.
std::vector<Stall> find_stalls(const Segment& segment);

// The waits that ranks have outside the queue: for p2p operations, and for windows' mutexes.
std::vector<Stall> find_noticed_waits(const Segment& segment);

}  // namespace shoal
