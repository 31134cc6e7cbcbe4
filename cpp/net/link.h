#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/bell.h"

namespace shoal {

// What precedes each message between nodes.
struct FrameHeader {
  enum class Type : uint8_t { kMessage, kProbe, kReply };

  uint64_t format = 0;
  uint64_t generation = 0;
  int32_t sender = 0;
  Type type = Type::kMessage;
  std::array<uint8_t, 3> padding{};
  // The round of resending that a probe belongs to.
  uint64_t resends = 0;
  // The message's, or the last one's before the probe.
  uint64_t number = 0;
  // How many the sender has received.
  uint64_t received = 0;
};

// Delivers one neighbour's messages once and in order, over a connection that may break. It has no
// socket or clock, and works as runtime/transport/delivery.py describes.
class Link {
 public:
  using Body = std::shared_ptr<const std::string>;
  // It may lose any frame. The first three fields of the header are left to it.
  using Transmit = std::function<void(const FrameHeader& header, std::string_view body)>;

  // Unless it `is_open`, messages are kept until the neighbour has been heard from.
  Link(Transmit transmit, bool is_open) : transmit_(std::move(transmit)), is_open_(is_open) {}

  void send(Body body, Clock::time_point now);
  // True if the frame's body is the next message.
  bool accept(const FrameHeader& header, Clock::time_point now);
  // When to call `probe`.
  [[nodiscard]] Clock::time_point deadline() const {
    return is_open_ && !unacknowledged_.empty() ? probe_at_ : kNever;
  }
  // Now and then, it returns for how long the neighbour has not answered.
  std::optional<Clock::duration> probe(Clock::time_point now);

 private:
  void await(Clock::time_point now);
  void resend(Clock::time_point now);
  void put(FrameHeader::Type type, uint64_t resends, uint64_t number, std::string_view body = {});

  Transmit transmit_;
  bool is_open_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  uint64_t resends_ = 0;
  std::deque<Body> unacknowledged_;
  Clock::time_point since_;
  Clock::time_point probe_at_;
  Clock::time_point complain_at_;
};

}  // namespace shoal
