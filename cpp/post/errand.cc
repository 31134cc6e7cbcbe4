#include "post/errand.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <utility>

#include "base/errors.h"

namespace shoal {
namespace {

// More would leave the cache before a reader on the same node came to them.
constexpr size_t kParcelsAhead = 3;

void require_rank(int rank, const Geometry& geometry) {
  if (rank < 0 || rank >= geometry.job_ranks) {
    throw std::invalid_argument("there is no rank " + std::to_string(rank) +
                                ": the job has ranks 0 to " +
                                std::to_string(geometry.job_ranks - 1));
  }
}

// What a rank sends to itself is read where it lies.
void short_circuit(Leg& leg, int own_rank) {
  const auto inlet = std::ranges::find(leg.inlets, own_rank, &Inlet::rank);
  for (Outgoing& message : leg.messages) {
    const auto own = std::ranges::find(message.recipients, own_rank, &Recipient::rank);
    if (own != message.recipients.end() && inlet != leg.inlets.end() && !inlet->message) {
      inlet->own_data = message.data;
      inlet->message = std::make_shared<Incoming>();
      inlet->message->is_open = inlet->message->is_closed = true;
      inlet->message->total_bytes = message.bytes;
      inlet->message->rows = message.rows;
      inlet->message->weight = own->weight;
      message.recipients.erase(own);
    }
  }
  std::erase_if(leg.messages, [](const Outgoing& message) { return message.recipients.empty(); });
}

}  // namespace

Errand::Errand(Request& request, std::vector<Leg> legs, const Geometry& geometry, int own_rank)
    : request_(request),
      legs_(std::move(legs)),
      budget_(geometry.post_bytes),
      keeps_pace_(!geometry.crowded),
      own_rank_(own_rank) {
  for (Leg& leg : legs_) {
    if (leg.mode != Leg::Mode::kJoin && leg.inlets.empty()) {
      throw std::invalid_argument("there is nothing to combine");
    }
    for (const Inlet& inlet : leg.inlets) {
      require_rank(inlet.rank, geometry);
    }
    short_circuit(leg, own_rank);
    for (Outgoing& message : leg.messages) {
      for (const Recipient& recipient : message.recipients) {
        require_rank(recipient.rank, geometry);
      }
      messages_.push_back(&message);
    }
  }
}

bool Errand::open(Counter& counter, Sorter& sorter, uint64_t first_serial) {
  first_serial_ = first_serial;
  for (; opened_ < messages_.size(); ++opened_) {
    messages_[opened_]->serial = first_serial + opened_;
    if (!post(counter, *messages_[opened_], true, opened_ < legs_.front().messages.size())) {
      return false;
    }
  }
  for (Leg& leg : legs_) {
    for (Inlet& inlet : leg.inlets) {
      if (!inlet.message) {
        inlet.message = sorter.expect(request_.key, inlet.rank, *this);
      }
    }
  }
  expects_ = true;
  return true;
}

Errand::Step Errand::step(Counter& counter) {
  if (leg_ < legs_.size()) {
    bool is_held_back = false;
    const bool has_received = receive(counter);
    const bool has_sent = send(counter, is_held_back);
    if (is_leg_done()) {
      reading_.reset();
      ++leg_;
    } else if (!has_sent && !has_received) {
      return is_held_back ? Step::kHeldBack : Step::kBlocked;
    }
  }
  if (leg_ < legs_.size()) {
    return Step::kMoved;
  }
  const auto is_out = [](const Outgoing* message) { return message->parcels_out > 0; };
  const bool must_wait =
      waits_for_returns_ && counter.bytes_out() > budget_ && std::ranges::any_of(messages_, is_out);
  return must_wait ? Step::kHeldBack : Step::kFinished;
}

Label Errand::label_for(const Outgoing& message) const {
  return {.key = request_.key,
          .serial = message.serial,
          .total_bytes = message.bytes,
          .rows = message.rows,
          .source = own_rank_,
          .for_daemon = !message.request.empty()};
}

bool Errand::post(Counter& counter, Outgoing& message, bool opens, bool with_data) {
  Label label = label_for(message);
  label.opens = opens;
  label.bytes = with_data ? std::min(kParcelBytes, message.bytes - message.sent_bytes) : 0;
  std::string_view note;
  if (opens) {
    const auto* signature = reinterpret_cast<const char*>(&request_.signature);
    note = label.for_daemon ? message.request : std::string_view(signature, sizeof(Signature));
  }
  if (counter.send(label, message.recipients, note, message.data + message.sent_bytes) == nullptr) {
    return false;
  }
  message.sent_bytes += label.bytes;
  ++message.parcels_out;
  return true;
}

bool Errand::spoil(Counter& counter, Outgoing& message) {
  Label label = label_for(message);
  label.spoils = true;
  label.bytes = std::min(kParcelBytes, request_.failure.size());
  const auto* reason = reinterpret_cast<const std::byte*>(request_.failure.data());
  if (counter.send(label, message.recipients, {}, reason) == nullptr) {
    return false;
  }
  message.sent_bytes = message.bytes;
  ++message.parcels_out;
  return true;
}

// After a failure the leg under way still sends what it has, but later ones have nothing valid.
bool Errand::send(Counter& counter, bool& is_held_back) {
  bool has_sent = false;
  for (Outgoing& message : legs_[leg_].messages) {
    const auto is_near = [&](const Recipient& each) { return counter.is_local(each.rank); };
    if (message.sent_bytes == message.bytes ||
        (keeps_pace_ && message.parcels_out >= kParcelsAhead &&
         std::ranges::all_of(message.recipients, is_near))) {
      continue;
    }
    const bool may_send = message.parcels_out == 0 || counter.bytes_out() < budget_;
    const bool is_spoiled = has_failed() && leg_ > failed_leg_;
    const bool sent =
        is_spoiled ? spoil(counter, message) : may_send && post(counter, message, false, true);
    (sent ? has_sent : is_held_back) = true;
  }
  return has_sent;
}

bool Errand::receive(Counter& counter) {
  const auto& inlets = legs_[leg_].inlets;
  bool are_open = true;
  for (const Inlet& inlet : inlets) {
    are_open &= inlet.message->is_open;
    if (const auto& reason = inlet.message->spoiled_by) {
      fail(Request::Status::kMismatch, *reason);
    }
  }
  if (are_open && !reading_ && !has_failed()) {
    begin_reading(counter);
  }
  if (!has_failed()) {
    return reading_ && reading_->step();
  }
  for (const Inlet& inlet : inlets) {
    for (Parcel* parcel : std::exchange(inlet.message->parcels, {})) {
      counter.release(*parcel);
    }
  }
  return false;
}

void Errand::begin_reading(Counter& counter) {
  const Signature& ours = request_.signature;
  for (const Inlet& inlet : legs_[leg_].inlets) {
    if (const auto& theirs = inlet.message->signature;
        theirs && theirs->digest() != ours.digest()) {
      fail(Request::Status::kMismatch,
           describe_mismatch(request_.describe(), properties_of(ours), own_rank_,
                             properties_of(*theirs), inlet.rank));
      return;
    }
  }
  try {
    reading_.emplace(legs_[leg_], request_, counter);
  } catch (const Mismatch& mismatch) {
    fail(Request::Status::kMismatch, mismatch.what());
  } catch (const std::bad_alloc&) {
    fail(Request::Status::kOutOfMemory, "rank " + std::to_string(own_rank_) + " is out of memory");
  }
}

void Errand::fail(Request::Status status, std::string reason) {
  if (!has_failed()) {
    outcome_ = status;
    failed_leg_ = leg_;
    request_.failure = std::move(reason);
  }
}

bool Errand::is_leg_done() const {
  const Leg& leg = legs_[leg_];
  const auto is_sent = [](const Outgoing& each) { return each.sent_bytes == each.bytes; };
  const auto is_closed = [](const Inlet& inlet) { return inlet.message->is_closed; };
  return (has_failed() ? std::ranges::all_of(leg.inlets, is_closed)
                       : reading_ && reading_->is_done()) &&
         std::ranges::all_of(leg.messages, is_sent);
}

bool Errand::is_long() const {
  const auto is_large = [](const Outgoing* message) { return message->bytes > kParcelBytes; };
  return legs_.size() > 1 || legs_.front().output_bytes > kParcelBytes ||
         std::ranges::any_of(messages_, is_large);
}

bool Errand::asks_daemon() const {
  return !messages_.empty() && !messages_.front()->request.empty();
}

std::vector<int> Errand::awaited() const {
  std::vector<int> ranks;
  const bool has_legs_left = leg_ < legs_.size();
  if (expects_ && has_legs_left) {
    for (const Inlet& inlet : legs_[leg_].inlets) {
      if (!inlet.message->is_closed) {
        ranks.push_back(inlet.rank);
      }
    }
  }
  for (const Outgoing* message : messages_) {
    if (message->parcels_out > 0 && (message->sent_bytes < message->bytes || !has_legs_left)) {
      for (const Recipient& recipient : message->recipients) {
        ranks.push_back(recipient.rank);
      }
    }
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

}  // namespace shoal
