#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "post/counter.h"

namespace shoal {

// The daemon's end of the post, for parcels to and from other nodes. It knows them by their
// offsets. Use it from one thread.
class Depot {
 public:
  Depot(std::shared_ptr<const Segment> segment, int doorbell)
      : segment_(std::move(segment)), doorbell_(doorbell) {}

  // The ranks' parcels for other nodes. The doorbell rings at the next parcel or return after this.
  std::vector<Parcel*> take() {
    segment_->header().depot_listens.store(true);
    std::vector<Parcel*> parcels;
    if (segment_->desk(segment_->ranks()).inbox.load() != 0) {
      for (const Address* address : counter().collect()) {
        parcels.push_back(&counter().parcel_at(address->parcel));
      }
    }
    return parcels;
  }

  // Posts a parcel from another node. Returns nothing if the heap is full.
  std::optional<uint64_t> deliver(const Label& label, std::span<const Recipient> recipients,
                                  std::string_view note, const std::byte* data) {
    const auto is_here = [this](const Recipient& each) { return counter().is_local(each.rank); };
    if (recipients.empty() || !std::ranges::all_of(recipients, is_here) ||
        label.bytes > kParcelBytes || note.size() > kMaxNoteBytes) {
      throw std::invalid_argument("a parcel from another node is too large, or not for this one");
    }
    const Parcel* parcel = counter().send(label, recipients, note, data);
    return parcel == nullptr ? std::nullopt : std::optional(counter().offset_of(parcel));
  }

  // The delivered parcels that have been read since the last call.
  std::vector<uint64_t> take_returns() {
    std::vector<uint64_t> offsets;
    if (counter_) {
      counter_->reclaim([&](const Parcel& each) { offsets.push_back(counter().offset_of(&each)); });
    }
    return offsets;
  }

  // Made at the first parcel, so that a job without any maps no heaps.
  Counter& counter() {
    if (!counter_) {
      counter_.emplace(*segment_, segment_->ranks(), doorbell_);
    }
    return *counter_;
  }

 private:
  std::shared_ptr<const Segment> segment_;
  int doorbell_;
  std::optional<Counter> counter_;
};

}  // namespace shoal
