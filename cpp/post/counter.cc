#include "post/counter.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <new>

namespace shoal {

Counter::Counter(const Segment& segment, int local_rank, int doorbell)
    : segment_(segment),
      heaps_(segment.heaps()),
      own_heap_(local_rank * segment.geometry().heap_bytes),
      first_rank_(segment.rank(0).global_rank),
      doorbell_(doorbell),
      desk_(segment.desk(local_rank)),
      allocator_(segment.geometry().heap_bytes) {}

Parcel* Counter::send(const Label& label, std::span<const Recipient> recipients,
                      std::string_view note, const std::byte* data) {
  const size_t own_bytes = sizeof(Parcel) + (recipients.size() * sizeof(Address)) + note.size();
  const auto place = allocator_.allocate(own_bytes);
  const auto room = place ? take_room(label.bytes) : std::nullopt;
  if (!place || !room) {
    if (place) {
      allocator_.release(*place, own_bytes);
    }
    return nullptr;
  }
  bytes_out_ += own_bytes + label.bytes;
  auto* parcel = new (heaps_ + own_heap_ + *place)
      Parcel{.label = label,
             .data = *room,
             .address_count = static_cast<uint32_t>(recipients.size()),
             .note_bytes = static_cast<uint32_t>(note.size())};
  std::ranges::copy(note, parcel->note_start());
  if (label.bytes > 0) {
    std::memcpy(heaps_ + parcel->data, data, label.bytes);
  }

  const auto addresses = parcel->addresses();
  uint32_t readers = 0;
  const Address* remote = nullptr;
  for (size_t i = 0; i < recipients.size(); ++i) {
    addresses[i] = {.next = 0, .parcel = offset_of(parcel), .recipient = recipients[i]};
    if (is_local(recipients[i].rank)) {
      ++readers;
    } else {
      remote = &addresses[i];
    }
  }
  parcel->readers.store(readers + (remote == nullptr ? 0 : 1), std::memory_order_relaxed);
  for (Address& address : addresses) {
    if (const int rank = address.recipient.rank; is_local(rank) || &address == remote) {
      const int reader = is_local(rank) ? rank - first_rank_ : segment_.ranks();
      push(segment_.desk(reader).inbox, address.next, &address, reader);
    }
  }
  return parcel;
}

std::span<Address* const> Counter::collect() {
  collected_.clear();
  uint64_t link = desk_.inbox.load() == 0 ? 0 : desk_.inbox.exchange(0);
  while (link != 0) {
    collected_.push_back(reinterpret_cast<Address*>(heaps_ + link - 1));
    link = collected_.back()->next;
  }
  std::ranges::reverse(collected_);
  return collected_;
}

void Counter::release(Parcel& parcel) {
  if (--parcel.readers == 0) {
    if (parcel.label.bytes == kParcelBytes && rooms_.size() < kRoomsAdopted) {
      rooms_.push_back(parcel.data);
      parcel.is_emptied = true;
    }
    const auto sender = static_cast<int>(offset_of(&parcel) / segment_.geometry().heap_bytes);
    push(segment_.desk(sender).returns, parcel.next, &parcel, sender);
  }
}

// A link is an offset plus one, so that zero ends a list.
void Counter::push(std::atomic<uint64_t>& list, uint64_t& next, const void* item, int owner) const {
  uint64_t first = list.load();
  do {
    next = first;
  } while (!list.compare_exchange_weak(first, offset_of(item) + 1));
  if (owner < segment_.ranks()) {
    segment_.desk(owner).ring();
  } else if (segment_.header().depot_listens.exchange(false)) {
    eventfd_write(doorbell_, 1);
  }
}

std::optional<uint64_t> Counter::take_room(size_t bytes) {
  if (bytes == kParcelBytes && !rooms_.empty()) {
    const uint64_t room = rooms_.back();
    rooms_.pop_back();
    return room;
  }
  const auto offset = allocator_.allocate(bytes);
  return offset ? std::optional(own_heap_ + *offset) : std::nullopt;
}

void Counter::free(Parcel& parcel) {
  bytes_out_ -= parcel.own_bytes() + parcel.label.bytes;
  if (parcel.label.bytes < kParcelBytes) {
    allocator_.release(parcel.data - own_heap_, parcel.label.bytes);
  } else if (!parcel.is_emptied) {
    rooms_.push_back(parcel.data);
  }
  allocator_.release(offset_of(&parcel) - own_heap_, parcel.own_bytes());
}

}  // namespace shoal
