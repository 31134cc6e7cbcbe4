#include "queue/join.h"

#include <algorithm>
#include <string>

#include "queue/matching.h"
#include "segment/node_lock.h"

namespace shoal {
namespace {

// The daemon has a row of submissions after the ranks', with one for each match.
Submission& daemons_submission(const Segment& segment, const Match& match) {
  return segment.submission(segment.ranks(), segment.index_of(match));
}

}  // namespace

std::vector<MissingContribution> find_missing_contributions(const Segment& segment, int local_rank,
                                                            uint64_t joins) {
  std::vector<MissingContribution> missing_contributions;
  const NodeLock lock(segment, local_rank, Clock::now() + std::chrono::milliseconds(10));
  if (!lock.held() || segment.aborted()) {
    return missing_contributions;
  }
  MatchTable(segment, lock).for_each_unmatched([&](Match& match) {
    const auto parts = segment.parts(match);
    const auto maker = std::ranges::find_if(parts, [](Part part) { return part.slot != kNone; });
    const Submission& submission = maker == parts.end()
                                       ? daemons_submission(segment, match)
                                       : segment.submission(maker - parts.begin(), maker->slot);
    if (parts[local_rank].slot == kNone && submission.joins < joins) {
      missing_contributions.push_back({.submission = submission, .key = match.key});
    }
  });
  return missing_contributions;
}

void announce_missing_contribution(const Segment& segment,
                                   const MissingContribution& missing_contribution) {
  const NodeLock lock(segment, NodeLock::kDaemon);
  if (const Match* match =
          lock.held() ? MatchTable(segment, lock).open(missing_contribution.key) : nullptr) {
    daemons_submission(segment, *match) = missing_contribution.submission;
  }
}

void stand_in(Request& request, const MissingContribution& missing_contribution) {
  const Submission& theirs = missing_contribution.submission;
  request.is_stand_in = true;
  request.key = missing_contribution.key;
  request.number = theirs.number;
  request.signature = theirs.signature;
  if (theirs.named) {
    request.name = std::string(theirs.name.view());
  }
  if (theirs.signature.kind == Kind::kAllreduce) {
    request.bytes = theirs.tensor_bytes;
  } else if (theirs.signature.kind != Kind::kBarrier) {
    request.signature.kind = Kind::kJoin;
  }
}

}  // namespace shoal
