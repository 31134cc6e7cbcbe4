#include "queue/matching.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/errors.h"

namespace shoal {

const Match* MatchTable::arrive(const Digest& key, int local_rank, Part part) {
  uint32_t& link = find(key);
  if (link == kNone) {
    link = allocate(key);
    ++header_.unmatched;
  }
  const uint32_t index = link;
  Match& match = segment_.match(index);
  segment_.parts(match)[local_rank] = part;
  count_in(match, local_rank);
  if (std::cmp_less(match.arrived, segment_.ranks())) {
    return nullptr;
  }
  link = match.next;
  --header_.unmatched;
  match.next = kNone;
  (has_matched() ? segment_.match(header_.last_matched).next : header_.first_matched) = index;
  header_.last_matched = index;
  return &match;
}

const Match* MatchTable::open(const Digest& key) {
  for (uint32_t at = header_.first_matched; at != kNone; at = segment_.match(at).next) {
    if (segment_.match(at).key == key) {
      return nullptr;
    }
  }
  uint32_t& link = find(key);
  if (link != kNone) {
    return nullptr;
  }
  link = allocate(key);
  ++header_.unmatched;
  return &segment_.match(link);
}

bool MatchTable::withdraw(const Digest& key, int local_rank) {
  uint32_t& link = find(key);
  if (link == kNone) {
    return false;
  }
  const uint32_t index = link;
  Match& match = segment_.match(index);
  const auto parts = segment_.parts(match);
  if (parts[local_rank].slot == kNone) {
    return false;  // Ours has matched, and a faster rank is using the name again.
  }
  parts[local_rank] = {};
  match.arrived = 0;
  for (int rank = 0; rank < segment_.ranks(); ++rank) {
    if (parts[rank].slot != kNone) {
      count_in(match, rank);
    }
  }
  if (match.arrived == 0) {
    link = match.next;
    --header_.unmatched;
    release(index);
  }
  return true;
}

uint32_t& MatchTable::find(const Digest& key) const {
  const auto buckets = segment_.buckets();
  uint32_t* link = &buckets[key.low & (buckets.size() - 1)];
  while (*link != kNone && segment_.match(*link).key != key) {
    link = &segment_.match(*link).next;
  }
  return *link;
}

uint32_t MatchTable::allocate(const Digest& key) {
  uint32_t index = header_.free_matches;
  if (index != kNone) {
    header_.free_matches = segment_.match(index).next;
  } else if (header_.matches_touched < segment_.geometry().slots()) {
    index = header_.matches_touched++;
  } else {
    throw QueueFull("this node's ranks have " + std::to_string(header_.matches_touched) +
                    " different requests waiting, which is the limit; do their names agree?");
  }
  Match& match = segment_.match(index);
  match.key = key;
  match.serial = ++header_.matches_opened;
  match.next = kNone;
  match.arrived = 0;
  std::ranges::fill(segment_.parts(match), Part{});
  return index;
}

void MatchTable::release(uint32_t index) {
  segment_.match(index).next = header_.free_matches;
  header_.free_matches = index;
}

void MatchTable::count_in(Match& match, int local_rank) const {
  const uint32_t slot = segment_.parts(match)[local_rank].slot;
  const Summary& theirs = segment_.submission(local_rank, slot).summary;
  Summary& all = match.summary;
  if (match.arrived++ == 0) {
    all = theirs;
    return;
  }
  all.bytes = std::max(all.bytes, theirs.bytes);
  all.route = all.signature == theirs.signature ? common_route(all.kind, all.route, theirs.route)
                                                : Route::kMismatch;
}

}  // namespace shoal
