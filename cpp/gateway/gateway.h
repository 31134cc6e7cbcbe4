#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "segment/segment.h"

namespace shoal {

// A request that all of this node's ranks have submitted.
struct Matched {
  std::vector<Part> parts;
  Digest key;
  Summary summary;
  // The first rank's.
  Submission submission{};
  // What the node sends: one tensor's worth for an allreduce, and otherwise its ranks' inputs
  // concatenated.
  size_t bytes = 0;
  size_t rows = 0;
  // The data itself if it is small, or the message if the node's ranks disagree.
  std::string payload;
};

// The daemon's end of the queue in a job that spans nodes. It takes matched requests out, and puts
// records into the log once the nodes have agreed on them. Any thread may call any method.
class Gateway {
 public:
  using Instruction = std::pair<const Matched*, Window>;

  explicit Gateway(std::shared_ptr<const Segment> segment) : segment_(std::move(segment)) {}

  // The doorbell rings at the next match after this call.
  [[nodiscard]] std::vector<Matched> take_matched() const;

  // Waits for room in the log, and returns the position after the new records. Throws PeerLost
  // after an abort, and std::invalid_argument for a window that is out of bounds.
  [[nodiscard]] uint64_t append(Route route, std::span<const Instruction> instructions) const;

  // Returns once every rank has run the log up to `position`. Throws PeerLost after an abort.
  void wait_until_run(uint64_t position) const;

  [[nodiscard]] const Segment& segment() const { return *segment_; }

 private:
  void describe(Matched& matched) const;
  void check(Route route, const Instruction& instruction) const;
  [[nodiscard]] std::optional<uint64_t> try_append(Route route,
                                                   std::span<const Instruction> plan) const;

  std::shared_ptr<const Segment> segment_;
};

}  // namespace shoal
