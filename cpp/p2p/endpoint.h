#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/size_class_allocator.h"
#include "p2p/chunk.h"
#include "segment/segment.h"

namespace shoal {

// Where one rank, or the daemon, sends and picks up chunks. It takes no lock that another process
// could die holding, and never waits. Use it from one thread at a time.
class Endpoint {
 public:
  // The daemon is the local rank after the last. `doorbell` is the eventfd that wakes it.
  Endpoint(const Segment& segment, int local_rank, int doorbell);

  // Copies the data in and tells its recipients. What is for other nodes goes to the daemon.
  // Returns null if the heap is full, and then nothing was sent.
  Chunk* send(const ChunkHeader& header, std::span<const Recipient> recipients,
              std::string_view note, const std::byte* data);

  // What has arrived, oldest first. The result is good until the next call.
  std::span<InboxEntry* const> collect();

  // Every reader must call this once for each chunk that it has collected.
  void release(Chunk& chunk);

  // Frees the chunks that all their readers have released, after showing each to `visit`.
  template <typename Visit>
  void reclaim(Visit visit) {
    uint64_t link = mailbox_.returns.load() == 0 ? 0 : mailbox_.returns.exchange(0);
    while (link != 0) {
      Chunk& chunk = chunk_at(link - 1);
      link = chunk.next;
      visit(chunk);
      free(chunk);
    }
  }

  [[nodiscard]] Chunk& chunk_at(uint64_t offset) const {
    return *reinterpret_cast<Chunk*>(heaps_ + offset);
  }
  [[nodiscard]] uint64_t offset_of(const void* place) const {
    return static_cast<const std::byte*>(place) - heaps_;
  }
  [[nodiscard]] const std::byte* data(const Chunk& chunk) const { return heaps_ + chunk.data; }
  [[nodiscard]] bool is_local(int rank) const {
    return rank >= first_rank_ && rank < first_rank_ + segment_.ranks();
  }
  // Of this endpoint's chunks that some reader still has.
  [[nodiscard]] size_t bytes_out() const { return bytes_out_; }
  [[nodiscard]] Mailbox& mailbox() const { return mailbox_; }

 private:
  // A reader keeps the buffer of a full chunk for its own next one, since it is in its cache.
  static constexpr size_t kBuffersAdopted = 4;

  void push(std::atomic<uint64_t>& list, uint64_t& next, const void* item, int owner) const;
  std::optional<uint64_t> take_buffer(size_t bytes);
  void free(Chunk& chunk);

  const Segment& segment_;
  std::byte* heaps_;
  const uint64_t own_heap_;
  const int first_rank_;
  const int doorbell_;
  Mailbox& mailbox_;
  SizeClassAllocator allocator_;
  // Free buffers for full chunks, in any heap of the node.
  std::vector<uint64_t> buffers_;
  size_t bytes_out_ = 0;
  std::vector<InboxEntry*> collected_;
};

}  // namespace shoal
