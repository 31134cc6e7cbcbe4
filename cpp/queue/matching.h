#pragma once

#include <cstdint>

#include "segment/node_lock.h"
#include "segment/segment.h"

namespace shoal {

// Pairs up the ranks' submissions by key, in whatever order they come. A request that every rank
// has submitted moves to the matched list, where it waits to be ordered.
//
// This is a view of the segment, valid while the lock that it was given is held.
class MatchTable {
 public:
  MatchTable(const Segment& segment, const NodeLock& /*held*/)
      : segment_(segment), header_(segment.header()) {}

  // Returns the request if this was the last rank missing. Throws QueueFull.
  const Match* arrive(const Digest& key, int local_rank, Part part);

  // Adds a request that no rank has submitted. Null if the key is here already, matched or not.
  const Match* open(const Digest& key);

  // Takes a submission back. False if it has matched already.
  bool withdraw(const Digest& key, int local_rank);

  // Offers each matched request, oldest first, and drops those that are taken.
  enum class Verdict : uint8_t { kTake, kSkip, kStop };
  template <typename Visit>
  void offer_matched(Visit visit) {
    uint32_t previous = kNone;
    uint32_t* link = &header_.first_matched;
    while (*link != kNone) {
      const uint32_t index = *link;
      Match& match = segment_.match(index);
      const Verdict verdict = visit(match);
      if (verdict == Verdict::kStop) {
        return;
      }
      if (verdict == Verdict::kTake) {
        *link = match.next;
        release(index);
      } else {
        previous = index;
        link = &match.next;
      }
    }
    header_.last_matched = previous;
  }

  [[nodiscard]] bool has_matched() const { return header_.first_matched != kNone; }

  template <typename Visit>
  void for_each_unmatched(Visit visit) const {
    if (header_.unmatched == 0) {
      return;
    }
    for (const uint32_t first : segment_.buckets()) {
      for (uint32_t index = first; index != kNone; index = segment_.match(index).next) {
        visit(segment_.match(index));
      }
    }
  }

 private:
  // The link that points to the key's entry, or the empty link at the end of its chain.
  [[nodiscard]] uint32_t& find(const Digest& key) const;
  uint32_t allocate(const Digest& key);
  void release(uint32_t index);
  void count_in(Match& match, int local_rank) const;

  const Segment& segment_;
  Header& header_;
};

}  // namespace shoal
