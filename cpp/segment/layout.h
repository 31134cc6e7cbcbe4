#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "base/bell.h"
#include "base/bytes.h"
#include "request/request.h"
#include "segment/life_sign.h"
#include "segment/wait_notice.h"

// The records that the processes of one node share. They hold indices, never pointers, since each
// process maps the segment at its own address.

namespace shoal {

constexpr uint32_t kNone = std::numeric_limits<uint32_t>::max();
constexpr int kMaxLocalRanks = 1024;

// Sizes that are fixed when a segment is made. Tests shrink them to reach every path with little
// data.
struct Geometry {
  int32_t ranks = 1;
  // The ranks of all nodes together.
  int32_t job_ranks = 1;
  // Whether the node has more busy processes than usable cores.
  bool crowded = false;
  // Requests that one rank may have in flight. Costs address space, and memory only when used.
  uint32_t max_in_flight = 16384;
  // Large tensors stream in pieces of this size. Smaller ones mean more sync points between ranks;
  // larger ones fall out of the cache.
  size_t chunk_bytes = 128 * kKiB;
  // Tensors up to this size are copied in at submission, and then need no sync point. Every rank
  // reads every copy, so the cost grows with the square of the rank count.
  size_t eager_bytes = 16 * kKiB;
  // Room for those copies, per rank. When it is full, small tensors stream too.
  size_t eager_buffer_bytes = 4 * kMiB;
  // A plan stops growing here. None of its requests finishes before all do.
  size_t fusion_bytes = 64 * kMiB;
  // Where data waits on its way to and from other nodes. The daemon divides it up.
  size_t exchange_bytes = 0;
  // A rank is held back once it has this many bytes of p2p chunks unread. Less would not fill a
  // fast link.
  size_t p2p_bytes = 16 * kMiB;
  // Where those chunks lie, per rank. Costs address space, once p2p is used.
  size_t heap_bytes = 1024 * kMiB;

  // The tuned sizes for a node of this shape.
  static Geometry for_node(int ranks, int job_ranks, int cores);

  // If so, the daemon orders the requests, through the Gateway.
  [[nodiscard]] bool spans_nodes() const { return job_ranks > ranks; }

  // A slot is reused only after the slowest rank has run its request, and that rank can be
  // `max_in_flight` requests behind.
  [[nodiscard]] uint32_t slots() const { return 2 * max_in_flight; }
};

// How a record in the log is carried out.
enum class Route : uint8_t {
  kEager,
  kLent,  // An engine in each worker uses it where it lies.
  kStreamed,
  kDelegated,  // Only ordered here. An engine in each worker moves the data.
  kMismatch,
  // The daemon writes these three.
  kContribute,  // Put a window of the node's combined input into the exchange.
  kDeliver,     // Take a window of the result from the exchange.
  kRefuse,      // Fail as a mismatch, with the message in the exchange.
};

// Where ranks submit different routes, the later one wins. But a request is lent only if all would
// lend it. The only such allgather is a deal's roll call, which has no data.
constexpr Route common_route(Kind kind, Route first, Route second) {
  if (std::min(first, second) == Route::kEager && std::max(first, second) == Route::kLent) {
    return kind == Kind::kAllgather ? Route::kEager : Route::kStreamed;
  }
  return std::max(first, second);
}

// Whether someone else waits for a rank to run such a record.
constexpr bool is_urgent(Route route) {
  return route != Route::kEager && route != Route::kMismatch;
}

// An idle engine *opens* an allreduce: it sends the first bytes to its peers while the request is
// still being ordered. They keep those until it has been, and then learn who has, a bit for each
// node. A node has at most one opening that has not been used, so none needs a label.
using Openers = uint64_t;
constexpr int kMostOpeningNodes = std::numeric_limits<Openers>::digits;
constexpr size_t kOpeningBytes = kMiB;

// The part of a request that one of the daemon's records is about.
struct Window {
  // In an allreduce's tensor; or else in the node's concatenated inputs, or in the result.
  uint64_t offset = 0;
  uint64_t bytes = 0;
  uint64_t in_exchange = 0;
  // The size of a whole allgather.
  uint64_t total_bytes = 0;
  uint64_t total_rows = 0;
  bool finishes = false;
  Openers openers = 0;  // Of a lent request.
};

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
  uint32_t eager_offset = 0;
};

// A request as its peers see it. Only its rank writes it.
struct alignas(kCacheLine) Submission {
  Summary summary;  // `bytes` is what this rank sends.
  uint64_t tensor_bytes = 0;
  uint64_t rows = 0;
  uint64_t number = 0;
  uint64_t joins = 0;  // How often its rank had called `join`.
  bool named = false;
  bool is_opened = false;  // By the rank's own engine.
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
  Window window;
};

// Where p2p messages reach a rank or the daemon: lists of chunks to read, and of its own that have
// been read.
struct Mailbox {
  alignas(kFalseSharingRange) std::atomic<uint64_t> inbox{0};
  std::atomic<uint64_t> returns{0};
  // Counts whatever may let a p2p operation go on.
  std::atomic<uint64_t> events{0};
  Bell bell;

  void ring() {
    ++events;
    bell.ring();
  }
};

// A rank's request in the express lane. The smallest lie wholly in one cache line.
struct alignas(kFalseSharingRange) ExpressCell {
  static constexpr size_t kBytes = 4 * kKiB;

  uint64_t fingerprint = 0;
  uint64_t rows = 0;
  uint64_t bytes = 0;
  alignas(kCacheLine / 2) std::array<std::byte, kBytes> data;
};

struct RankState {
  int32_t global_rank = 0;
  LifeSign life;
  // Sync points that this rank has reached, over all streamed plans.
  alignas(kFalseSharingRange) std::atomic<uint64_t> sync_points{0};
  // Log records that it has finished.
  alignas(kFalseSharingRange) std::atomic<uint64_t> cursor{0};
  // Its threads that are inside a blocking call. While there is one, the progress thread rests.
  alignas(kFalseSharingRange) std::atomic<uint32_t> callers{0};
  Bell progress_bell;
  Mailbox mailbox;
  // For whoever watches the job: its steps, and its time in calls that wait.
  alignas(kFalseSharingRange) std::atomic<uint64_t> steps{0};
  std::atomic<uint64_t> waited_ns{0};
  // For its daemon. The first grows while lent requests get on, and is odd while there are any.
  std::atomic<uint64_t> loan_steps{0};
  std::atomic<uint64_t> loans_finished{0};
  alignas(kFalseSharingRange) std::array<WaitNotice, WaitNotice::kTopics> waits;
  std::array<ExpressCell, 2> express;
};

enum class AbortCause : uint8_t {
  kNone,
  kRankLeft,
  kRankDied,
  kDaemonLost,
  kNetworkFailed,
  kStalled,
  kMemberLost
};

// One word, so that a process which dies while aborting cannot leave half a record.
struct alignas(sizeof(uint64_t)) Abort {
  int32_t rank = -1;
  uint32_t cause = 0;
};

struct Header {
  uint64_t format = 0;
  Geometry geometry;
  std::atomic<Abort> abort;
  // Set by a fault that follows a rank's orderly exit, which p2p and windows outlive.
  std::atomic<bool> is_broken{false};
  std::atomic<bool> has_departures{false};
  std::atomic<bool> is_p2p_used{false};

  // Rung when a request matches, a sync point completes, or the generation aborts.
  alignas(kFalseSharingRange) Bell activity;
  // Rung for those who watch the generation: at its end, and when a rank raises its life sign.
  Bell ended;
  // Rung for the daemon when a rank's cursor moves.
  Bell cursor_moved;
  // Whether the daemon wants its doorbell rung at the next match.
  std::atomic<bool> gateway_listens{false};

  Mailbox daemon_mailbox;
  // Whether the daemon wants its other doorbell rung at the next chunk.
  std::atomic<bool> daemon_endpoint_listens{false};

  // The holder's local rank plus one. It guards the fields up to the counters, the matches, the
  // buckets and the writing of the log.
  alignas(kFalseSharingRange) std::atomic<uint32_t> lock{0};
  uint32_t matches_touched = 0;
  uint64_t matches_opened = 0;
  uint32_t free_matches = kNone;
  std::atomic<uint32_t> unmatched{0};  // The express lane reads it without the lock.
  uint32_t first_matched = kNone;
  uint32_t last_matched = kNone;

  // Counters that only grow, which waiting ranks poll without the lock: the records that are in the
  // log or that an executor may put there, and those among them that peers or the daemon wait for.
  alignas(kFalseSharingRange) std::atomic<uint64_t> runnable{0};
  std::atomic<uint64_t> urgent{0};
  std::atomic<uint64_t> log_length{0};

  alignas(kFalseSharingRange) std::atomic<uint64_t> express_arrivals{0};
};

static_assert(std::atomic<Abort>::is_always_lock_free);

}  // namespace shoal
