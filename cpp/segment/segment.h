#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/mapping.h"
#include "segment/layout.h"

namespace shoal {

// One process's mapping of a generation's shared memory. The memory has no name in any file system,
// so it goes away with the last process that holds it. Forked children do not inherit the mapping.
class Segment {
 public:
  // Streamed plans alternate between two buffers per rank.
  static constexpr size_t kChunksPerRank = 2;

  // Makes a segment for local ranks with these global ranks. The caller owns the descriptor.
  static int create(const Geometry& geometry, const std::vector<int>& global_ranks);

  // Maps the segment. The descriptor stays the caller's, and may be closed at once.
  explicit Segment(int descriptor);
  ~Segment() = default;
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  Segment(Segment&&) = delete;
  Segment& operator=(Segment&&) = delete;

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] int ranks() const { return geometry_.ranks; }
  [[nodiscard]] Header& header() const { return *at<Header>(0); }
  [[nodiscard]] std::span<RankState> rank_table() const {
    return {at<RankState>(offsets_.rank_table), static_cast<size_t>(ranks())};
  }
  [[nodiscard]] RankState& rank(int local_rank) const { return rank_table()[local_rank]; }

  [[nodiscard]] std::span<uint32_t> buckets() const {
    return {at<uint32_t>(offsets_.buckets), offsets_.bucket_count};
  }
  [[nodiscard]] Match& match(uint32_t index) const {
    return *at<Match>(offsets_.matches + (index * offsets_.match_stride));
  }
  [[nodiscard]] LogRecord& record(uint64_t position) const {
    return *at<LogRecord>(offsets_.log +
                          (position % geometry_.max_in_flight * offsets_.record_stride));
  }
  template <typename MatchOrRecord>
  [[nodiscard]] std::span<Part> parts(MatchOrRecord& owner) const {
    return {reinterpret_cast<Part*>(&owner + 1), static_cast<size_t>(ranks())};
  }

  [[nodiscard]] uint32_t index_of(const Match& match) const {
    const auto offset = static_cast<size_t>(reinterpret_cast<const std::byte*>(&match) - base_);
    return static_cast<uint32_t>((offset - offsets_.matches) / offsets_.match_stride);
  }
  [[nodiscard]] Submission& submission(size_t local_rank, uint32_t slot) const {
    return at<Submission>(offsets_.submissions)[(local_rank * geometry_.slots()) + slot];
  }
  [[nodiscard]] std::byte* eager_buffer(size_t local_rank) const {
    return base_ + offsets_.eager_buffers + (local_rank * geometry_.eager_buffer_bytes);
  }
  [[nodiscard]] std::byte* chunk(size_t local_rank, uint64_t number) const {
    const size_t index = (local_rank * kChunksPerRank) + (number % kChunksPerRank);
    return base_ + offsets_.chunks + (index * geometry_.chunk_bytes);
  }
  [[nodiscard]] std::byte* exchange() const { return base_ + offsets_.exchange; }

  // The heaps for p2p chunks: one for each rank, and then the daemon's. The first call maps them.
  [[nodiscard]] std::byte* heaps() const;
  [[nodiscard]] Mailbox& mailbox(int local_rank) const {
    return local_rank < ranks() ? rank(local_rank).mailbox : header().daemon_mailbox;
  }
  [[nodiscard]] WaitNotice& wait_notice(int local_rank, WaitNotice::Topic topic) const {
    return rank(local_rank).waits.at(topic);
  }

  // Log records that every rank has finished.
  [[nodiscard]] uint64_t slowest_cursor() const;
  // Wakes the threads that can run new records. Urgent ones cannot wait until a rank asks.
  void wake_executors(bool urgent) const;

  // Faults in what every job uses, since a fresh page is many times slower than a warm one.
  void warm_up() const;

  // Ends the generation and wakes every waiter. The first cause is kept.
  void abort(AbortCause cause, int global_rank) const;
  [[nodiscard]] bool aborted() const { return header().abort.load().cause != 0; }
  [[nodiscard]] std::string abort_reason() const;

  // Returns true as soon as the rank has died, or false once the generation has ended otherwise.
  [[nodiscard]] bool wait_for_death(int local_rank) const;

  // Says that a rank of any node has gone, and that all it sent has been delivered here.
  void note_departure(int global_rank) const;
  // As that, but a rank that has given no cause has died, and whoever wakes must see so at once.
  void note_exit(int global_rank) const;
  [[nodiscard]] bool has_left(int global_rank) const { return departure(global_rank).load(); }
  // By global rank. Empty if nobody has left.
  [[nodiscard]] std::vector<bool> departures() const;
  // Ends p2p and windows too, even if the generation has ended by an orderly exit.
  void break_off() const;
  [[nodiscard]] bool is_broken() const;

 private:
  struct Offsets {
    Offsets() = default;
    explicit Offsets(const Geometry& geometry);

    size_t bucket_count = 0;
    size_t match_stride = 0;
    size_t record_stride = 0;
    size_t rank_table = 0;
    size_t departures = 0;
    size_t buckets = 0;
    size_t chunks = 0;
    size_t log = 0;  // This and what follows is touched only on demand.
    size_t exchange = 0;
    size_t matches = 0;
    size_t submissions = 0;
    size_t eager_buffers = 0;
    size_t end = 0;
  };

  Segment(int descriptor, const Geometry& geometry);

  template <typename T>
  [[nodiscard]] T* at(size_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  [[nodiscard]] std::atomic<bool>& departure(int global_rank) const;
  void ring_mailboxes() const;
  void record_ending(AbortCause cause, int global_rank) const;

  Geometry geometry_;
  Offsets offsets_;
  Mapping mapping_;
  std::byte* base_;
  mutable Mapping heaps_;
  mutable std::once_flag heaps_mapped_;
};

}  // namespace shoal
