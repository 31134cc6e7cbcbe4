#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "p2p/endpoint.h"
#include "p2p/matcher.h"
#include "p2p/reading.h"
#include "p2p/round.h"
#include "request/request.h"

namespace shoal {

// One rank's part in a request that travels point to point: rounds that run one after another, in
// steps that never wait. All its messages are opened at the start, so that they pair up in the
// order in which operations were submitted.
//
// A rank may have `p2p_bytes` of chunks unread. Beyond that each message gets one chunk at a
// time, and an operation does not finish while it has any out. So a slow reader holds its sender
// back, and yet no operation ever waits for another.
class P2pOperation {
 public:
  enum class Step : uint8_t { kMoved, kBlocked, kHeldBack, kFinished };

  // Throws std::invalid_argument for a rank that the job lacks.
  P2pOperation(Request& request, std::vector<Round> rounds, const Geometry& geometry, int own_rank);

  // Returns false if the heap is full. Call it again until it has returned true.
  bool open(Endpoint& endpoint, MessageMatcher& matcher, uint64_t first_serial);
  Step step(Endpoint& endpoint);

  // A reader has finished with one chunk of the message that has this serial.
  void note_return(uint64_t serial) { --messages_[serial - first_serial_]->chunks_out; }
  [[nodiscard]] uint64_t first_serial() const { return first_serial_; }
  [[nodiscard]] size_t message_count() const { return messages_.size(); }

  // Whether it takes more than one step after its peers have opened their messages.
  [[nodiscard]] bool is_long() const;
  // The ranks that it waits for at this moment. Daemons answer for ranks that have left.
  [[nodiscard]] std::vector<int> awaited() const;
  [[nodiscard]] bool asks_daemon() const;
  // Lets it finish with chunks out, since their readers may be gone. False if that is not all that
  // it waits for.
  bool stop_waiting_for_returns() {
    waits_for_returns_ = false;
    return round_ == rounds_.size();
  }

  [[nodiscard]] Request& request() const { return request_; }
  [[nodiscard]] Request::Status outcome() const { return outcome_; }

 private:
  bool send_chunk(Endpoint& endpoint, Outgoing& message, bool opens, bool with_data);
  bool send_error(Endpoint& endpoint, Outgoing& message);
  bool send(Endpoint& endpoint, bool& is_held_back);
  bool receive(Endpoint& endpoint);
  void begin_reading(Endpoint& endpoint);
  void fail(Request::Status status, std::string reason);
  [[nodiscard]] bool has_failed() const { return outcome_ != Request::Status::kDone; }
  [[nodiscard]] bool is_round_done() const;
  [[nodiscard]] ChunkHeader header_for(const Outgoing& message) const;

  Request& request_;
  std::vector<Round> rounds_;
  std::vector<Outgoing*> messages_;
  const size_t budget_;
  // If not, ranks take turns on the cores, and each should do all that it can in its turn.
  const bool keeps_pace_;
  const int own_rank_;

  uint64_t first_serial_ = 0;
  bool expects_ = false;
  size_t opened_ = 0;
  size_t round_ = 0;
  std::optional<Reading> reading_;
  bool waits_for_returns_ = true;
  Request::Status outcome_ = Request::Status::kDone;
  size_t failed_round_ = 0;
};

}  // namespace shoal
