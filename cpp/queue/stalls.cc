#include "queue/stalls.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "queue/descriptions.h"
#include "queue/matching.h"
#include "segment/node_lock.h"

namespace shoal {
namespace {

Stall unmatched_request(const Segment& segment, Match& match) {
  Stall stall{.identity = match.serial, .key = match.key, .what = {}, .missing_ranks = {}};
  const auto parts = segment.parts(match);
  for (int rank = 0; rank < segment.ranks(); ++rank) {
    if (parts[rank].slot == kNone) {
      stall.missing_ranks.push_back(segment.rank(rank).global_rank);
    } else if (stall.what.empty()) {
      stall.what = describe(segment.submission(rank, parts[rank].slot));
    }
  }
  return stall;
}

std::optional<Stall> unfinished_sync_point(const Segment& segment) {
  uint64_t furthest = 0;
  for (const RankState& state : segment.rank_table()) {
    furthest = std::max(furthest, state.sync_points.load());
  }
  Stall stall{.identity = Digest{}.add("sync point").add(furthest).low,
              .key = {},
              .what = "a transfer that is under way",
              .missing_ranks = {}};
  for (const RankState& state : segment.rank_table()) {
    if (state.sync_points.load() < furthest) {
      stall.missing_ranks.push_back(state.global_rank);
    }
  }
  return stall.missing_ranks.empty() ? std::nullopt : std::optional(stall);
}

}  // namespace

std::vector<Stall> find_stalls(const Segment& segment) {
  std::vector<Stall> stalls;
  if (segment.aborted()) {
    return stalls;
  }
  if (auto sync_point = unfinished_sync_point(segment)) {
    stalls.push_back(std::move(*sync_point));
  }
  const NodeLock lock(segment, NodeLock::kDaemon, Clock::now() + std::chrono::milliseconds(50));
  if (lock.held()) {
    MatchTable(segment, lock).for_each_unmatched([&](Match& match) {
      if (match.arrived > 0) {
        stalls.push_back(unmatched_request(segment, match));
      }
    });
  } else if (const auto holder = static_cast<int>(segment.header().lock.load());
             holder > 0 && holder <= segment.ranks()) {
    stalls.push_back({.identity = Digest{}.add("lock").add(segment.header().runnable.load()).low,
                      .key = {},
                      .what = "a submission that is under way",
                      .missing_ranks = {segment.rank(holder - 1).global_rank}});
  }
  return stalls;
}

std::vector<Stall> find_noticed_waits(const Segment& segment) {
  std::vector<Stall> stalls;
  for (RankState& state : segment.rank_table()) {
    for (WaitNotice& notice : state.waits) {
      if (auto content = segment.is_broken() ? std::nullopt : notice.read()) {
        stalls.push_back(
            {.identity =
                 Digest{}.add(content->what).add(content->identity).add(state.global_rank).low,
             .key = {},
             .what = content->what + " on rank " + std::to_string(state.global_rank),
             .missing_ranks = std::move(content->ranks)});
      }
    }
  }
  return stalls;
}

}  // namespace shoal
