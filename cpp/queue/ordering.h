#pragma once

#include "queue/matching.h"
#include "segment/segment.h"

namespace shoal {

// Appends one plan to the log: the oldest matched request, fused with the later ones of its kind,
// dtype and op, up to the byte threshold. Does nothing if none has matched.
//
// The log cannot overflow. A record that the slowest rank has not run is in flight on that rank,
// and the log has room for all that one rank may have in flight.
void order_next_plan(const Segment& segment, MatchTable& table);

}  // namespace shoal
