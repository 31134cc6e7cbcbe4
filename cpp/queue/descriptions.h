#pragma once

#include <optional>
#include <span>
#include <string>

#include "segment/segment.h"

namespace shoal {

inline std::string describe(const Submission& submission) {
  const auto name = submission.named ? std::optional(submission.name.view()) : std::nullopt;
  return describe_request(submission.signature.kind, name, submission.number);
}

// For a request about which this node's ranks disagree.
inline std::string describe_mismatch(const Segment& segment, std::span<const Part> parts) {
  const Submission& first = segment.submission(0, parts[0].slot);
  size_t rank = 1;
  while (segment.submission(rank, parts[rank].slot).summary.signature == first.summary.signature) {
    ++rank;
  }
  const Submission& other = segment.submission(rank, parts[rank].slot);
  const auto ranks = segment.rank_table();
  return describe_mismatch(describe(first), properties_of(first.signature), ranks[0].global_rank,
                           properties_of(other.signature), ranks[rank].global_rank);
}

}  // namespace shoal
