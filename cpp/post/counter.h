#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/size_class_allocator.h"
#include "post/parcel.h"
#include "segment/segment.h"

namespace shoal {

// Where one rank, or the daemon, sends and picks up parcels. It takes no lock that another process
// could die holding, and never waits. Use it from one thread at a time.
class Counter {
 public:
  // The daemon is the local rank after the last. `doorbell` is the eventfd that wakes it.
  Counter(const Segment& segment, int local_rank, int doorbell);

  // Copies the data in and posts it. What is for other nodes goes to the daemon. Returns null if
  // the heap is full, and then nothing was sent.
  Parcel* send(const Label& label, std::span<const Recipient> recipients, std::string_view note,
               const std::byte* data);

  // What has arrived, oldest first. The result is good until the next call.
  std::span<Address* const> collect();

  // Every reader must call this once for each parcel that it has collected.
  void release(Parcel& parcel);

  // Frees the parcels that all their readers have released, after showing each to `visit`.
  template <typename Visit>
  void reclaim(Visit visit) {
    uint64_t link = desk_.returns.load() == 0 ? 0 : desk_.returns.exchange(0);
    while (link != 0) {
      Parcel& parcel = parcel_at(link - 1);
      link = parcel.next;
      visit(parcel);
      free(parcel);
    }
  }

  [[nodiscard]] Parcel& parcel_at(uint64_t offset) const {
    return *reinterpret_cast<Parcel*>(heaps_ + offset);
  }
  [[nodiscard]] uint64_t offset_of(const void* place) const {
    return static_cast<const std::byte*>(place) - heaps_;
  }
  [[nodiscard]] const std::byte* data(const Parcel& parcel) const { return heaps_ + parcel.data; }
  [[nodiscard]] bool is_local(int rank) const {
    return rank >= first_rank_ && rank < first_rank_ + segment_.ranks();
  }
  // Of this counter's parcels that some reader still has.
  [[nodiscard]] size_t bytes_out() const { return bytes_out_; }
  [[nodiscard]] Desk& desk() const { return desk_; }

 private:
  // A reader keeps the room of a full parcel for its own next one, since its cache has those lines.
  static constexpr size_t kRoomsAdopted = 4;

  void push(std::atomic<uint64_t>& list, uint64_t& next, const void* item, int owner) const;
  std::optional<uint64_t> take_room(size_t bytes);
  void free(Parcel& parcel);

  const Segment& segment_;
  std::byte* heaps_;
  const uint64_t own_heap_;
  const int first_rank_;
  const int doorbell_;
  Desk& desk_;
  StashAllocator allocator_;
  // Free rooms for full parcels, in any heap of the node.
  std::vector<uint64_t> rooms_;
  size_t bytes_out_ = 0;
  std::vector<Address*> collected_;
};

}  // namespace shoal
