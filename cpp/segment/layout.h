#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "base/bell.h"
#include "base/bytes.h"
#include "queue/request.h"

// The records that the processes of one node share. They hold indices, never pointers, since each
// process maps the segment at its own address.

namespace shoal {

constexpr uint32_t kNone = std::numeric_limits<uint32_t>::max();
constexpr int kMaxLocalRanks = 1024;

// Sizes that are fixed when a segment is made. Tests shrink them to reach every path with little
// data.
struct Geometry {
  int32_t ranks = 1;
  // Whether the node has more ranks than usable cores.
  bool crowded = false;
  // Requests that one rank may have in flight. Costs address space, and memory only when used.
  uint32_t max_in_flight = 16384;
  // Large tensors stream in pieces of this size. Smaller ones mean more meetings between ranks;
  // larger ones fall out of the cache.
  size_t chunk_bytes = 128 * kKiB;
  // Tensors up to this size are copied in at submission, and then need no meeting. Every rank reads
  // every copy, so the cost grows with the square of the rank count.
  size_t eager_bytes = 16 * kKiB;
  // Room for those copies, per rank. When it is full, small tensors stream too.
  size_t stash_bytes = 4 * kMiB;
  // A plan stops growing here. None of its requests finishes before all do.
  size_t fusion_bytes = 64 * kMiB;

  // The tuned sizes for a node of this shape.
  static Geometry for_node(int ranks, int cores);

  // A slot is reused only after the slowest rank has run its request, and that rank can be
  // `max_in_flight` requests behind.
  [[nodiscard]] uint32_t slots() const { return 2 * max_in_flight; }
};

// How a matched request is carried out.
enum class Route : uint8_t { kEager, kStreamed, kMismatch };

// What matching and ordering need to know, so that neither reads other ranks' submissions.
struct Summary {
  uint64_t signature = 0;
  uint64_t bytes = 0;
  Kind kind = Kind::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  Route route = Route::kEager;
};

// Where one rank's part of a request lies.
struct Part {
  uint32_t slot = kNone;
  uint32_t stash_offset = 0;
};

// A request as its peers see it. Only its rank writes it.
struct alignas(kCacheLine) Submission {
  Summary summary;  // `bytes` is what this rank sends.
  uint64_t rows = 0;
  uint64_t number = 0;
  bool named = false;
  Signature signature;
  FixedText<190> name;
};

// A request that some ranks have submitted. One Part per rank follows it in memory.
struct Match {
  Digest key;
  Summary summary;
  uint32_t next = kNone;
  uint32_t arrived = 0;
  uint64_t serial = 0;  // Tells one use of a name from the next.
};

// One request in the plan log. One Part per rank follows it in memory.
struct LogRecord {
  uint32_t plan_length = 0;  // Set on the first record of each plan.
  Route route = Route::kEager;
};

struct RankState {
  int32_t global_rank = 0;
  // Meetings that this rank has reached, over all streamed plans.
  alignas(kFalseSharingRange) std::atomic<uint64_t> meetings{0};
  // Log records that it has finished.
  alignas(kFalseSharingRange) std::atomic<uint64_t> cursor{0};
  // Its threads that are inside a blocking call. While there is one, the progress thread rests.
  alignas(kFalseSharingRange) std::atomic<uint32_t> callers{0};
  Bell progress_bell;
};

enum class AbortCause : uint8_t { kNone, kRankLeft, kRankDied, kDaemonLost };

// One word, so that a process which dies while aborting cannot leave half a record.
struct alignas(sizeof(uint64_t)) Abort {
  int32_t rank = -1;
  uint32_t cause = 0;
};

struct Header {
  uint64_t format = 0;
  Geometry geometry;
  std::atomic<Abort> abort;

  // Rung when a request matches, a meeting completes, or the generation aborts.
  alignas(kFalseSharingRange) Bell activity;

  // The holder's local rank plus one. It guards the fields up to the counters, the matches, the
  // buckets and the writing of the log.
  alignas(kFalseSharingRange) std::atomic<uint32_t> lock{0};
  uint32_t matches_touched = 0;
  uint64_t matches_opened = 0;
  uint32_t free_matches = kNone;
  uint32_t unmatched = 0;
  uint32_t first_matched = kNone;
  uint32_t last_matched = kNone;

  // Counters that only grow, which waiting ranks poll without the lock.
  alignas(kFalseSharingRange) std::atomic<uint64_t> matched{0};
  std::atomic<uint64_t> matched_streamed{0};
  std::atomic<uint64_t> log_length{0};
};

static_assert(std::atomic<Abort>::is_always_lock_free);

}  // namespace shoal
