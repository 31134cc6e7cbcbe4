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

#include "p2p/endpoint.h"

namespace shoal {

// The daemon's p2p endpoint, for chunks to and from other nodes. It knows them by their
// offsets. Use it from one thread.
class DaemonEndpoint {
 public:
  DaemonEndpoint(std::shared_ptr<const Segment> segment, int doorbell)
      : segment_(std::move(segment)), doorbell_(doorbell) {}

  // The ranks' chunks for other nodes. The doorbell rings at the next chunk or return after this.
  std::vector<Chunk*> take() {
    segment_->header().daemon_endpoint_listens.store(true);
    std::vector<Chunk*> chunks;
    if (segment_->mailbox(segment_->ranks()).inbox.load() != 0) {
      for (const InboxEntry* inbox_entry : endpoint().collect()) {
        chunks.push_back(&endpoint().chunk_at(inbox_entry->chunk));
      }
    }
    return chunks;
  }

  // Delivers a chunk from another node. Returns nothing if the heap is full.
  std::optional<uint64_t> deliver(const ChunkHeader& header, std::span<const Recipient> recipients,
                                  std::string_view note, const std::byte* data) {
    const auto is_here = [this](const Recipient& each) { return endpoint().is_local(each.rank); };
    if (recipients.empty() || !std::ranges::all_of(recipients, is_here) ||
        header.bytes > kP2pChunkBytes || note.size() > kMaxNoteBytes) {
      throw std::invalid_argument("a chunk from another node is too large, or not for this one");
    }
    const Chunk* chunk = endpoint().send(header, recipients, note, data);
    return chunk == nullptr ? std::nullopt : std::optional(endpoint().offset_of(chunk));
  }

  // The delivered chunks that have been read since the last call.
  std::vector<uint64_t> take_returns() {
    std::vector<uint64_t> offsets;
    if (endpoint_) {
      endpoint_->reclaim(
          [&](const Chunk& each) { offsets.push_back(endpoint().offset_of(&each)); });
    }
    return offsets;
  }

  // Made at the first chunk, so that a job without any maps no heaps.
  Endpoint& endpoint() {
    if (!endpoint_) {
      endpoint_.emplace(*segment_, segment_->ranks(), doorbell_);
    }
    return *endpoint_;
  }

 private:
  std::shared_ptr<const Segment> segment_;
  int doorbell_;
  std::optional<Endpoint> endpoint_;
};

}  // namespace shoal
