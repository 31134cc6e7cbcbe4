#include "post/sorter.h"

#include <cstring>
#include <utility>

namespace shoal {

std::shared_ptr<Incoming> Sorter::expect(const Digest& key, int source, Errand& reader) {
  auto message = pair_up(key, source, false);
  message->reader = &reader;
  return message;
}

Errand* Sorter::sort(const Address& address) {
  Parcel& parcel = counter_.parcel_at(address.parcel);
  const Label label = parcel.label;
  const Digest identity = Digest{}.add(label.source).add(label.serial);
  std::shared_ptr<Incoming> message;
  if (label.opens) {
    message = pair_up(label.key, label.source, true);
    message->is_open = true;
    message->total_bytes = label.total_bytes;
    message->rows = label.rows;
    message->weight = address.recipient.weight;
    if (parcel.note_bytes == sizeof(Signature)) {
      std::memcpy(&message->signature.emplace(), parcel.note_start(), sizeof(Signature));
    }
  } else {
    message = under_way_.at(identity);
  }

  message->arrived_bytes += label.bytes;
  message->is_closed = label.spoils || message->arrived_bytes >= message->total_bytes;
  if (label.spoils) {
    message->spoiled_by.emplace(reinterpret_cast<const char*>(counter_.data(parcel)), label.bytes);
  }
  if (label.spoils || label.bytes == 0) {
    counter_.release(parcel);
  } else {
    message->parcels.push_back(&parcel);
  }
  if (label.opens && !message->is_closed) {
    under_way_.emplace(identity, message);
  } else if (!label.opens && message->is_closed) {
    under_way_.erase(identity);
  }
  return message->reader;
}

bool Sorter::holds(Digest key, int source) const {
  const auto entry = unpaired_.find(key.add(source));
  return entry != unpaired_.end() && entry->second.front()->is_open;
}

std::shared_ptr<Incoming> Sorter::pair_up(Digest key, int source, bool is_opener) {
  const auto entry = unpaired_.try_emplace(key.add(source)).first;
  auto& waiting = entry->second;
  if (waiting.empty() || waiting.front()->is_open == is_opener) {
    return waiting.emplace_back(std::make_shared<Incoming>());
  }
  auto message = std::move(waiting.front());
  waiting.pop_front();
  if (waiting.empty()) {
    unpaired_.erase(entry);
  }
  return message;
}

}  // namespace shoal
