#include "p2p/endpoint.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <new>

namespace shoal {

Endpoint::Endpoint(const Segment& segment, int local_rank, int doorbell)
    : segment_(segment),
      heaps_(segment.heaps()),
      own_heap_(local_rank * segment.geometry().heap_bytes),
      first_rank_(segment.rank(0).global_rank),
      doorbell_(doorbell),
      mailbox_(segment.mailbox(local_rank)),
      allocator_(segment.geometry().heap_bytes) {}

Chunk* Endpoint::send(const ChunkHeader& header, std::span<const Recipient> recipients,
                      std::string_view note, const std::byte* data) {
  const size_t own_bytes = sizeof(Chunk) + (recipients.size() * sizeof(InboxEntry)) + note.size();
  const auto place = allocator_.allocate(own_bytes);
  const auto buffer = place ? take_buffer(header.bytes) : std::nullopt;
  if (!place || !buffer) {
    if (place) {
      allocator_.release(*place, own_bytes);
    }
    return nullptr;
  }
  bytes_out_ += own_bytes + header.bytes;
  auto* chunk = new (heaps_ + own_heap_ + *place)
      Chunk{.header = header,
            .data = *buffer,
            .recipient_count = static_cast<uint32_t>(recipients.size()),
            .note_bytes = static_cast<uint32_t>(note.size())};
  std::ranges::copy(note, chunk->note_start());
  if (header.bytes > 0) {
    std::memcpy(heaps_ + chunk->data, data, header.bytes);
  }

  const auto inbox_entries = chunk->inbox_entries();
  uint32_t readers = 0;
  const InboxEntry* remote = nullptr;
  for (size_t i = 0; i < recipients.size(); ++i) {
    inbox_entries[i] = {.next = 0, .chunk = offset_of(chunk), .recipient = recipients[i]};
    if (is_local(recipients[i].rank)) {
      ++readers;
    } else {
      remote = &inbox_entries[i];
    }
  }
  chunk->readers.store(readers + (remote == nullptr ? 0 : 1), std::memory_order_relaxed);
  for (InboxEntry& inbox_entry : inbox_entries) {
    if (const int rank = inbox_entry.recipient.rank; is_local(rank) || &inbox_entry == remote) {
      const int reader = is_local(rank) ? rank - first_rank_ : segment_.ranks();
      push(segment_.mailbox(reader).inbox, inbox_entry.next, &inbox_entry, reader);
    }
  }
  return chunk;
}

std::span<InboxEntry* const> Endpoint::collect() {
  collected_.clear();
  uint64_t link = mailbox_.inbox.load() == 0 ? 0 : mailbox_.inbox.exchange(0);
  while (link != 0) {
    collected_.push_back(reinterpret_cast<InboxEntry*>(heaps_ + link - 1));
    link = collected_.back()->next;
  }
  std::ranges::reverse(collected_);
  return collected_;
}

void Endpoint::release(Chunk& chunk) {
  if (--chunk.readers == 0) {
    if (chunk.header.bytes == kP2pChunkBytes && buffers_.size() < kBuffersAdopted) {
      buffers_.push_back(chunk.data);
      chunk.is_emptied = true;
    }
    const auto sender = static_cast<int>(offset_of(&chunk) / segment_.geometry().heap_bytes);
    push(segment_.mailbox(sender).returns, chunk.next, &chunk, sender);
  }
}

// A link is an offset plus one, so that zero ends a list.
void Endpoint::push(std::atomic<uint64_t>& list, uint64_t& next, const void* item,
                    int owner) const {
  uint64_t first = list.load();
  do {
    next = first;
  } while (!list.compare_exchange_weak(first, offset_of(item) + 1));
  if (owner < segment_.ranks()) {
    segment_.mailbox(owner).ring();
  } else if (segment_.header().daemon_endpoint_listens.exchange(false)) {
    eventfd_write(doorbell_, 1);
  }
}

std::optional<uint64_t> Endpoint::take_buffer(size_t bytes) {
  if (bytes == kP2pChunkBytes && !buffers_.empty()) {
    const uint64_t buffer = buffers_.back();
    buffers_.pop_back();
    return buffer;
  }
  const auto offset = allocator_.allocate(bytes);
  return offset ? std::optional(own_heap_ + *offset) : std::nullopt;
}

void Endpoint::free(Chunk& chunk) {
  bytes_out_ -= chunk.own_bytes() + chunk.header.bytes;
  if (chunk.header.bytes < kP2pChunkBytes) {
    allocator_.release(chunk.data - own_heap_, chunk.header.bytes);
  } else if (!chunk.is_emptied) {
    buffers_.push_back(chunk.data);
  }
  allocator_.release(offset_of(&chunk) - own_heap_, chunk.own_bytes());
}

}  // namespace shoal
