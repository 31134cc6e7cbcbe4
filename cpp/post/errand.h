#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "post/counter.h"
#include "post/leg.h"
#include "post/reading.h"
#include "post/sorter.h"
#include "request/request.h"

namespace shoal {

// One rank's part in a request that travels by post: legs that run one after another, in steps
// that never wait. All its messages are opened at the start, so that they pair up in the order in
// which errands were submitted.
//
// A rank may have `post_bytes` of parcels unread. Beyond that each message gets one parcel at a
// time, and an errand does not finish while it has any out. So a slow reader holds its sender back,
// and yet no errand ever waits for another.
class Errand {
 public:
  enum class Step : uint8_t { kMoved, kBlocked, kHeldBack, kFinished };

  // Throws std::invalid_argument for a rank that the job lacks.
  Errand(Request& request, std::vector<Leg> legs, const Geometry& geometry, int own_rank);

  // Returns false if the heap is full. Call it again until it has returned true.
  bool open(Counter& counter, Sorter& sorter, uint64_t first_serial);
  Step step(Counter& counter);

  // A reader has finished with one parcel of the message that has this serial.
  void note_return(uint64_t serial) { --messages_[serial - first_serial_]->parcels_out; }
  [[nodiscard]] uint64_t first_serial() const { return first_serial_; }
  [[nodiscard]] size_t message_count() const { return messages_.size(); }

  // Whether it takes more than one step after its peers have opened their messages.
  [[nodiscard]] bool is_long() const;
  // The ranks that it waits for at this moment. Daemons answer for ranks that have left.
  [[nodiscard]] std::vector<int> awaited() const;
  [[nodiscard]] bool asks_daemon() const;
  // Lets it finish with parcels out, since their readers may be gone. False if that is not all that
  // it waits for.
  bool stop_waiting_for_returns() {
    waits_for_returns_ = false;
    return leg_ == legs_.size();
  }

  [[nodiscard]] Request& request() const { return request_; }
  [[nodiscard]] Request::Status outcome() const { return outcome_; }

 private:
  bool post(Counter& counter, Outgoing& message, bool opens, bool with_data);
  bool spoil(Counter& counter, Outgoing& message);
  bool send(Counter& counter, bool& is_held_back);
  bool receive(Counter& counter);
  void begin_reading(Counter& counter);
  void fail(Request::Status status, std::string reason);
  [[nodiscard]] bool has_failed() const { return outcome_ != Request::Status::kDone; }
  [[nodiscard]] bool is_leg_done() const;
  [[nodiscard]] Label label_for(const Outgoing& message) const;

  Request& request_;
  std::vector<Leg> legs_;
  std::vector<Outgoing*> messages_;
  const size_t budget_;
  // If not, ranks take turns on the cores, and each should do all that it can in its turn.
  const bool keeps_pace_;
  const int own_rank_;

  uint64_t first_serial_ = 0;
  bool expects_ = false;
  size_t opened_ = 0;
  size_t leg_ = 0;
  std::optional<Reading> reading_;
  bool waits_for_returns_ = true;
  Request::Status outcome_ = Request::Status::kDone;
  size_t failed_leg_ = 0;
};

}  // namespace shoal
