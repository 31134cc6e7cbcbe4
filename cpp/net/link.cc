#include "net/link.h"

#include <algorithm>
#include <utility>

namespace shoal {
namespace {

// A reset costs this long. Less would put probes between the steps of more jobs.
constexpr Clock::duration kProbeAfter = std::chrono::milliseconds(200);
constexpr Clock::duration kSlowestProbes = std::chrono::seconds(1);
constexpr std::chrono::seconds kFirstComplaint{10};
constexpr std::chrono::seconds kComplaintPeriod{60};

}  // namespace

void Link::send(Body body, Clock::time_point now) {
  if (unacknowledged_.empty()) {
    await(now);
  }
  ++sent_;
  if (is_open_) {
    put(FrameHeader::Type::kMessage, 0, sent_, *body);
  }
  unacknowledged_.push_back(std::move(body));
}

bool Link::accept(const FrameHeader& header, Clock::time_point now) {
  while (!unacknowledged_.empty() && sent_ - unacknowledged_.size() < header.received) {
    unacknowledged_.pop_front();
    await(now);
  }
  const bool shows_loss = header.type == FrameHeader::Type::kReply &&
                          header.received < header.number && header.resends == resends_;
  if (!std::exchange(is_open_, true) || shows_loss) {
    resend(now);
  }
  if (header.type == FrameHeader::Type::kProbe) {
    put(FrameHeader::Type::kReply, header.resends, header.number);
  }
  const bool is_next = header.type == FrameHeader::Type::kMessage && header.number == received_ + 1;
  received_ += is_next ? 1 : 0;
  return is_next;
}

std::optional<Clock::duration> Link::probe(Clock::time_point now) {
  if (now < deadline()) {
    return std::nullopt;
  }
  probe_at_ = now + std::clamp((now - since_) / 4, kProbeAfter, kSlowestProbes);
  put(FrameHeader::Type::kProbe, resends_, sent_);
  if (now < complain_at_) {
    return std::nullopt;
  }
  complain_at_ = now + kComplaintPeriod;
  return now - since_;
}

void Link::await(Clock::time_point now) {
  since_ = now;
  probe_at_ = now + kProbeAfter;
  complain_at_ = now + kFirstComplaint;
}

void Link::resend(Clock::time_point now) {
  ++resends_;  // So the replies to probes that are still on their way cause no more.
  await(now);
  uint64_t number = sent_ - unacknowledged_.size();
  for (const Body& body : unacknowledged_) {
    put(FrameHeader::Type::kMessage, 0, ++number, *body);
  }
}

void Link::put(FrameHeader::Type type, uint64_t resends, uint64_t number, std::string_view body) {
  transmit_({.type = type, .resends = resends, .number = number, .received = received_}, body);
}

}  // namespace shoal
