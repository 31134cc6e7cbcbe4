#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/size_class_allocator.h"
#include "request/request.h"
#include "segment/segment.h"

namespace shoal {

// One rank's requests in flight, and the submission slots and eager buffer space that they occupy.
// Any thread may call any method.
class RequestTable {
 public:
  RequestTable(const Segment& segment, int local_rank);

  // Gives the request its key and slot, and writes it where peers can read it. Throws
  // std::invalid_argument if its name is in flight, or QueueFull.
  Part admit(Request& request);

  // Gives the request the key that `admit` would, and lets `finish_at_once` try to finish it
  // without a slot. False if it has not, and then the table is as it was.
  template <typename Finish>
  bool bypass(Request& request, Finish finish_at_once) {
    const std::scoped_lock lock(mutex_);
    request.number = request.name ? 0 : last_number(request) + 1;
    request.key = key_of(request);
    if ((request.name && names_.contains(request.key)) || !finish_at_once()) {
      return false;
    }
    last_number(request) += request.name ? 0 : 1;
    return true;
  }

  // Undoes `admit` for a request that no peer will read.
  void forget(Request& request);

  // Fills `requests` with this rank's part in the records from `position` on.
  void look_up(uint64_t position, size_t count, std::vector<Request*>& requests);

  // Hands finished requests back to their callers. Their slots stay readable until every rank has
  // passed `log_end`.
  void finish(std::span<Request* const> requests, Request::Status status, uint64_t log_end);

  // `abort_all` then leaves the request to `finish` or `abort`.
  void lend(const Request& request);
  void abort(Request& request, const std::string& reason);
  void abort_all(const std::string& reason);

  // Returns how often this rank has now called `join`.
  uint64_t count_join();
  size_t in_flight();

 private:
  struct Slot {
    Request* request = nullptr;
    uint32_t eager_offset = 0;
    uint32_t eager_bytes = 0;
    uint64_t log_end = 0;
    bool is_lent = false;
  };

  // Looking at the peers' cursors costs cache misses, so slots are taken back in batches.
  static constexpr size_t kReclaimBatch = 16;

  static Digest key_of(const Request& request);
  uint64_t& last_number(const Request& request);
  uint32_t take_slot();
  void reclaim();
  void free_slot(uint32_t index);
  void leave_flight(Request& request);
  void fail(Request& request, const std::string& reason);
  void publish(const Request& request, size_t sent_bytes, bool eager) const;

  const Segment& segment_;
  const int local_rank_;

  std::mutex mutex_;
  std::vector<Slot> slots_;
  std::vector<uint32_t> free_slots_;
  std::deque<uint32_t> finished_slots_;
  SizeClassAllocator eager_buffer_;
  std::unordered_set<Digest, Digest::Hash> names_;
  size_t in_flight_ = 0;
  uint64_t unnamed_ = 0;
  uint64_t barriers_ = 0;
  uint64_t joins_ = 0;
};

}  // namespace shoal
