#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "request/request.h"
#include "segment/segment.h"
#include "transfers/scaling.h"

namespace shoal {

// One rank's view of a run of fused requests in the log.
struct Plan {
  const Segment& segment;
  size_t me;  // The local rank.
  uint64_t position;
  std::span<Request* const> requests;

  [[nodiscard]] size_t ranks() const { return static_cast<size_t>(segment.ranks()); }
  [[nodiscard]] Part part(size_t request, size_t local_rank) const {
    return segment.parts(segment.record(position + request))[local_rank];
  }
  [[nodiscard]] const Submission& submission(size_t request, size_t local_rank) const {
    return segment.submission(local_rank, part(request, local_rank).slot);
  }

  [[nodiscard]] const Window& window(size_t request) const {
    return segment.record(position + request).window;
  }

  // The arithmetic of an allreduce within this node, without its memory.
  [[nodiscard]] Reduction reduction(size_t request) const {
    return node_reduction(requests[request]->signature, segment.geometry());
  }
};

// A streamed plan, cut into steps that never wait. All ranks meet at a *sync point* between two,
// so any thread can take the next step, and none is ever stuck inside the user's memory.
class Transfer {
 public:
  Transfer() = default;
  virtual ~Transfer() = default;
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  Transfer(Transfer&&) = delete;
  Transfer& operator=(Transfer&&) = delete;

  // Both are the same on every rank.
  [[nodiscard]] virtual size_t chunks() const = 0;
  [[nodiscard]] virtual size_t steps() const = 0;

  virtual void run_step(size_t step) = 0;
};

// Fused tensors are never copied together. A stream only says where each would lie if they were,
// starting on a cache line so that no cut falls inside an element.
class Stream {
 public:
  struct Piece {
    size_t tensor;
    size_t in_tensor;
    size_t in_stream;
    size_t bytes;
  };

  void append(size_t bytes) {
    const size_t begin = round_up(size(), kCacheLine);
    extents_.push_back({.begin = begin, .end = begin + bytes});
  }
  [[nodiscard]] size_t size() const { return extents_.empty() ? 0 : extents_.back().end; }

  [[nodiscard]] bool is_one_piece(size_t begin, size_t end) const {
    const auto extent = std::ranges::upper_bound(extents_, begin, {}, &Extent::end);
    return extent != extents_.end() && extent->begin <= begin && end <= extent->end;
  }

  template <typename Visit>
  void for_each_piece(size_t begin, size_t end, Visit visit) const {
    auto extent = std::ranges::upper_bound(extents_, begin, {}, &Extent::end);
    for (; extent != extents_.end() && extent->begin < end; ++extent) {
      const size_t from = std::max(begin, extent->begin);
      const size_t to = std::min(end, extent->end);
      if (from < to) {
        visit(Piece{.tensor = static_cast<size_t>(extent - extents_.begin()),
                    .in_tensor = from - extent->begin,
                    .in_stream = from,
                    .bytes = to - from});
      }
    }
  }

 private:
  struct Extent {
    size_t begin;
    size_t end;
  };
  std::vector<Extent> extents_;
};

}  // namespace shoal
