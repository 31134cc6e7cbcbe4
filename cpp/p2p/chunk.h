#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/bytes.h"

// Point-to-point (p2p) messages go from one rank to others, with no negotiation. A message travels
// as chunks. They lie in the sender's heap, and all its readers on the node read the one copy.

namespace shoal {

// The same on every node. Larger ones fall out of the cache before they are read.
constexpr size_t kP2pChunkBytes = 128 * kKiB;
constexpr size_t kMaxNoteBytes = 512;

// All that a chunk says about itself. It crosses the network as it lies.
struct ChunkHeader {
  // Messages with one key, from one rank to another, are received in the order of their openers.
  Digest key{};
  // Tells the sender's messages apart.
  uint64_t serial = 0;
  uint64_t total_bytes = 0;
  uint64_t rows = 0;
  uint32_t bytes = 0;
  int32_t source = 0;
  // The first of its message. Its note is the sender's Signature, and it may have no data.
  bool opens = false;
  // The sender has failed, and ends the message here. The data says why.
  bool is_error = false;
  // The recipient's daemon reads it, and the note is a request.
  bool for_daemon = false;
};

struct Recipient {
  int32_t rank = 0;
  // What the recipient multiplies the data by.
  double weight = 1;
};

struct InboxEntry {
  uint64_t next = 0;
  uint64_t chunk = 0;
  Recipient recipient;
};

// Its addresses and its note follow it in memory. Offsets are into the node's heaps.
struct Chunk {
  ChunkHeader header;
  uint64_t data = 0;
  // A link in the sender's returns.
  uint64_t next = 0;
  uint32_t recipient_count = 0;
  uint32_t note_bytes = 0;
  std::atomic<uint32_t> readers{0};
  // Its last reader has kept the buffer in which the data lay.
  bool is_emptied = false;

  [[nodiscard]] std::span<InboxEntry> inbox_entries() {
    return {reinterpret_cast<InboxEntry*>(this + 1), recipient_count};
  }
  [[nodiscard]] char* note_start() {
    return reinterpret_cast<char*>(inbox_entries().data() + recipient_count);
  }
  [[nodiscard]] std::string_view note() { return {note_start(), note_bytes}; }
  [[nodiscard]] size_t own_bytes() const {
    return sizeof(Chunk) + (recipient_count * sizeof(InboxEntry)) + note_bytes;
  }
};

}  // namespace shoal
