#include "queue/request_table.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "base/errors.h"

namespace shoal {

// Unnamed requests leave the kind out, so that ranks whose nth calls differ get an error, not a
// hang. Barriers count apart, since they may be called on either side of an asynchronous request.
Digest RequestTable::key_of(const Request& request) {
  const Kind kind = request.signature.kind;
  if (request.name) {
    return Digest{}.add(static_cast<uint64_t>(kind) + 2).add(*request.name);
  }
  return Digest{}.add(kind == Kind::kBarrier ? 1U : 0U).add(request.number);
}

RequestTable::RequestTable(const Segment& segment, int local_rank)
    : segment_(segment),
      local_rank_(local_rank),
      eager_buffer_(segment.geometry().eager_buffer_bytes) {}

Part RequestTable::admit(Request& request) {
  const Geometry& geometry = segment_.geometry();
  const bool only_receives = request.signature.kind == Kind::kBroadcast &&
                             request.signature.root != segment_.rank(local_rank_).global_rank;
  const size_t sent_bytes = only_receives ? 0 : request.bytes;

  const std::scoped_lock lock(mutex_);
  if (in_flight_ >= geometry.max_in_flight) {
    throw QueueFull::of_rank(in_flight_);
  }
  if (request.is_stand_in) {
    last_number(request) = std::max(last_number(request), request.number);
  } else {
    request.number = request.name ? 0 : ++last_number(request);
    request.key = key_of(request);
  }
  if (request.name && !names_.insert(request.key).second) {
    throw name_in_flight(request);
  }
  ++in_flight_;
  request.slot = take_slot();
  Slot& slot = slots_[request.slot];
  slot = {.request = &request};
  if (!request.ticket && sent_bytes > 0 && sent_bytes <= geometry.eager_bytes) {
    if (const auto offset = eager_buffer_.allocate(sent_bytes)) {
      slot.eager_offset = *offset;
      slot.eager_bytes = static_cast<uint32_t>(sent_bytes);
      std::memcpy(segment_.eager_buffer(local_rank_) + *offset, request.input, sent_bytes);
    }
  }
  publish(request, sent_bytes, slot.eager_bytes == sent_bytes);
  return {.slot = request.slot, .eager_offset = slot.eager_offset};
}

void RequestTable::publish(const Request& request, size_t sent_bytes, bool eager) const {
  const Signature& signature = request.signature;
  Submission& submission = segment_.submission(local_rank_, request.slot);
  submission.summary = {.signature = signature.digest(),
                        .bytes = sent_bytes,
                        .kind = signature.kind,
                        .dtype = signature.dtype,
                        .op = signature.op,
                        .route = eager ? Route::kEager : Route::kStreamed};
  if (request.ticket) {
    submission.summary.route = Route::kDelegated;
  } else if (request.is_lendable) {
    submission.summary.route = Route::kLent;
  }
  submission.tensor_bytes = request.bytes;
  submission.rows = request.rows;
  submission.number = request.number;
  submission.joins = request.is_stand_in ? joins_ - 1 : joins_;
  submission.is_opened = request.is_opened;
  submission.named = request.name.has_value();
  submission.signature = signature;
  if (request.name) {
    submission.name.assign(*request.name);
  }
}

void RequestTable::forget(Request& request) {
  const std::scoped_lock lock(mutex_);
  if (slots_[request.slot].request != &request) {
    return;  // An abort got there first.
  }
  // The next call takes this one's place, as it does on ranks that never made this one.
  if (!request.name && last_number(request) == request.number) {
    --last_number(request);
  }
  leave_flight(request);
  free_slot(request.slot);
}

void RequestTable::look_up(uint64_t position, size_t count, std::vector<Request*>& requests) {
  const std::scoped_lock lock(mutex_);
  requests.clear();
  for (size_t i = 0; i < count; ++i) {
    const Part part = segment_.parts(segment_.record(position + i))[local_rank_];
    requests.push_back(slots_[part.slot].request);
  }
}

void RequestTable::finish(std::span<Request* const> requests, Request::Status status,
                          uint64_t log_end) {
  const std::scoped_lock lock(mutex_);
  for (Request* request : requests) {
    leave_flight(*request);
    slots_[request->slot].log_end = log_end;
    finished_slots_.push_back(request->slot);
    const bool lacks_memory = status == Request::Status::kDone &&
                              request->signature.kind == Kind::kAllgather && !request->ticket &&
                              request->gathered.data() == nullptr;
    request->status.store(lacks_memory ? Request::Status::kOutOfMemory : status,
                          std::memory_order_release);
  }
}

void RequestTable::lend(const Request& request) {
  const std::scoped_lock lock(mutex_);
  slots_[request.slot].is_lent = true;
}

void RequestTable::abort(Request& request, const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  fail(request, reason);
}

void RequestTable::abort_all(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  for (const Slot& slot : slots_) {
    if (slot.request != nullptr && !slot.is_lent) {
      fail(*slot.request, reason);
    }
  }
}

void RequestTable::fail(Request& request, const std::string& reason) {
  leave_flight(request);
  request.failure = request.describe() + " cannot finish: " + reason;
  request.status.store(Request::Status::kAborted, std::memory_order_release);
}

uint64_t RequestTable::count_join() {
  const std::scoped_lock lock(mutex_);
  return ++joins_;
}

size_t RequestTable::in_flight() {
  const std::scoped_lock lock(mutex_);
  return in_flight_;
}

uint64_t& RequestTable::last_number(const Request& request) {
  return request.signature.kind == Kind::kBarrier ? barriers_ : unnamed_;
}

uint32_t RequestTable::take_slot() {
  const bool all_used = free_slots_.empty() && slots_.size() == segment_.geometry().slots();
  if (all_used || finished_slots_.size() >= kReclaimBatch) {
    reclaim();
  }
  if (free_slots_.empty()) {
    slots_.emplace_back();
    return static_cast<uint32_t>(slots_.size() - 1);
  }
  const uint32_t index = free_slots_.back();
  free_slots_.pop_back();
  return index;
}

void RequestTable::reclaim() {
  const uint64_t slowest = segment_.slowest_cursor();
  while (!finished_slots_.empty() && slots_[finished_slots_.front()].log_end <= slowest) {
    free_slot(finished_slots_.front());
    finished_slots_.pop_front();
  }
}

void RequestTable::free_slot(uint32_t index) {
  if (const Slot& slot = slots_[index]; slot.eager_bytes > 0) {
    eager_buffer_.release(slot.eager_offset, slot.eager_bytes);
  }
  free_slots_.push_back(index);
}

void RequestTable::leave_flight(Request& request) {
  slots_[request.slot].request = nullptr;
  if (request.name) {
    names_.erase(request.key);
  }
  --in_flight_;
}

}  // namespace shoal
