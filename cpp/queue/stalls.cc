#include "queue/stalls.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "queue/descriptions.h"
#include "queue/matching.h"
#include "segment/node_lock.h"

namespace shoal {
namespace {

Holdup unmatched_request(const Segment& segment, Match& match) {
  Holdup holdup{.identity = match.serial, .key = match.key, .what = {}, .missing_ranks = {}};
  const auto parts = segment.parts(match);
  for (int rank = 0; rank < segment.ranks(); ++rank) {
    if (parts[rank].slot == kNone) {
      holdup.missing_ranks.push_back(segment.rank(rank).global_rank);
    } else if (holdup.what.empty()) {
      holdup.what = describe(segment.submission(rank, parts[rank].slot));
    }
  }
  return holdup;
}

std::optional<Holdup> unfinished_meeting(const Segment& segment) {
  uint64_t furthest = 0;
  for (const RankState& state : segment.rank_table()) {
    furthest = std::max(furthest, state.meetings.load());
  }
  Holdup holdup{.identity = Digest{}.add("meeting").add(furthest).low,
                .key = {},
                .what = "a transfer that is under way",
                .missing_ranks = {}};
  for (const RankState& state : segment.rank_table()) {
    if (state.meetings.load() < furthest) {
      holdup.missing_ranks.push_back(state.global_rank);
    }
  }
  return holdup.missing_ranks.empty() ? std::nullopt : std::optional(holdup);
}

}  // namespace

std::vector<Holdup> find_holdups(const Segment& segment) {
  std::vector<Holdup> holdups;
  if (segment.aborted()) {
    return holdups;
  }
  if (auto meeting = unfinished_meeting(segment)) {
    holdups.push_back(std::move(*meeting));
  }
  const NodeLock lock(segment, NodeLock::kDaemon, Clock::now() + std::chrono::milliseconds(50));
  if (lock.held()) {
    MatchTable(segment, lock).for_each_unmatched([&](Match& match) {
      if (match.arrived > 0) {
        holdups.push_back(unmatched_request(segment, match));
      }
    });
  } else if (const auto holder = static_cast<int>(segment.header().lock.load());
             holder > 0 && holder <= segment.ranks()) {
    holdups.push_back({.identity = Digest{}.add("lock").add(segment.header().runnable.load()).low,
                       .key = {},
                       .what = "a submission that is under way",
                       .missing_ranks = {segment.rank(holder - 1).global_rank}});
  }
  return holdups;
}

std::vector<Holdup> find_noticed_waits(const Segment& segment) {
  std::vector<Holdup> holdups;
  for (RankState& state : segment.rank_table()) {
    for (WaitNotice& notice : state.waits) {
      if (auto content = segment.is_broken() ? std::nullopt : notice.read()) {
        holdups.push_back(
            {.identity =
                 Digest{}.add(content->what).add(content->identity).add(state.global_rank).low,
             .key = {},
             .what = content->what + " on rank " + std::to_string(state.global_rank),
             .missing_ranks = std::move(content->ranks)});
      }
    }
  }
  return holdups;
}

}  // namespace shoal
