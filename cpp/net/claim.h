#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "net/records.h"
#include "segment/layout.h"

namespace shoal {

// A request that every rank of some consecutive nodes has submitted.
struct Claim {
  // A larger result goes through the engine, since the tree would carry it to every node.
  static constexpr size_t kMostPayloadBytes = 256 * kKiB;

  Digest key;
  // That of the first of those ranks, and that rank.
  Submission submission{};
  int32_t rank = 0;
  Route route = Route::kEager;
  uint64_t rows = 0;
  Openers openers = 0;
  // What each node sends. An allreduce has one entry for all.
  std::vector<uint64_t> sizes;
  // The data so far if the route is eager, or the message if ranks disagree.
  std::string payload;

  [[nodiscard]] bool reduces() const { return submission.signature.kind == Kind::kAllreduce; }

  void write(RecordWriter& writer) const {
    writer.write(key, submission, rank, route, rows, openers, sizes, payload);
  }
  static Claim read(RecordReader& reader);
  // Of neighbouring runs of nodes, in order. It uses them up.
  static Claim join(std::span<Claim> parts);
};

}  // namespace shoal
