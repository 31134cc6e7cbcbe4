#pragma once

#include <cstddef>
#include <string>

#include "transfers/plan.h"

// A rank's part in moving data between nodes, which needs no sync point: it copies windows into and
// out of the exchange as the daemon's records say. StreamedAllreduce contributes to an allreduce.

namespace shoal {

// Copies in whatever part of each window this rank sends, in a broadcast or allgather.
void contribute_shares(const Plan& plan);

void deliver(const Plan& plan);

std::string refusal(const Plan& plan, size_t request);

}  // namespace shoal
