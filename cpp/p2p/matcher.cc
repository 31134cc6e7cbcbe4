#include "p2p/matcher.h"

#include <cstring>
#include <utility>

namespace shoal {

std::shared_ptr<Incoming> MessageMatcher::expect(const Digest& key, int source,
                                                 P2pOperation& reader) {
  auto message = pair_up(key, source, false);
  message->reader = &reader;
  return message;
}

P2pOperation* MessageMatcher::match(const InboxEntry& inbox_entry) {
  Chunk& chunk = endpoint_.chunk_at(inbox_entry.chunk);
  const ChunkHeader header = chunk.header;
  const Digest identity = Digest{}.add(header.source).add(header.serial);
  std::shared_ptr<Incoming> message;
  if (header.opens) {
    message = pair_up(header.key, header.source, true);
    message->is_open = true;
    message->total_bytes = header.total_bytes;
    message->rows = header.rows;
    message->weight = inbox_entry.recipient.weight;
    if (chunk.note_bytes == sizeof(Signature)) {
      std::memcpy(&message->signature.emplace(), chunk.note_start(), sizeof(Signature));
    }
  } else {
    message = under_way_.at(identity);
  }

  message->arrived_bytes += header.bytes;
  message->is_closed = header.is_error || message->arrived_bytes >= message->total_bytes;
  if (header.is_error) {
    message->error.emplace(reinterpret_cast<const char*>(endpoint_.data(chunk)), header.bytes);
  }
  if (header.is_error || header.bytes == 0) {
    endpoint_.release(chunk);
  } else {
    message->chunks.push_back(&chunk);
  }
  if (header.opens && !message->is_closed) {
    under_way_.emplace(identity, message);
  } else if (!header.opens && message->is_closed) {
    under_way_.erase(identity);
  }
  return message->reader;
}

bool MessageMatcher::holds(Digest key, int source) const {
  const auto entry = unpaired_.find(key.add(source));
  return entry != unpaired_.end() && entry->second.front()->is_open;
}

std::shared_ptr<Incoming> MessageMatcher::pair_up(Digest key, int source, bool is_opener) {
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
