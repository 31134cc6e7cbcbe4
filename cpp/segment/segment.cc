#include "segment/segment.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <new>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "base/mapping.h"

namespace shoal {
namespace {

// Raise the last byte with any change to layout.h, so that mixed installations refuse each other.
constexpr uint64_t kFormat = 0x53484F414C000005;
constexpr size_t kPage = 4 * kKiB;

[[noreturn]] void throw_errno(const char* action) {
  throw std::system_error(errno, std::generic_category(), action);
}

void validate(const Geometry& geometry, size_t members) {
  if (geometry.ranks < 1 || geometry.ranks > kMaxLocalRanks ||
      std::cmp_not_equal(members, geometry.ranks)) {
    throw std::invalid_argument("a node holds from 1 to " + std::to_string(kMaxLocalRanks) +
                                " ranks");
  }
  if (geometry.chunk_bytes == 0 || geometry.chunk_bytes % kCacheLine != 0 ||
      geometry.max_in_flight == 0) {
    throw std::invalid_argument("a segment needs chunks of whole cache lines, and request slots");
  }
}

Geometry read_geometry(int descriptor) {
  struct {
    uint64_t format = 0;
    Geometry geometry;
  } start;
  if (pread(descriptor, &start, sizeof start, 0) != sizeof start || start.format != kFormat) {
    throw std::invalid_argument(
        "the shared memory was not made by this version of Shoal; run the launcher and the script "
        "from one installation");
  }
  return start.geometry;
}

size_t all_heap_bytes(const Geometry& geometry) {
  return (static_cast<size_t>(geometry.ranks) + 1) * geometry.heap_bytes;
}

}  // namespace

Geometry Geometry::for_node(int ranks, int job_ranks, int cores) {
  const int daemons = job_ranks > ranks ? 1 : 0;
  Geometry geometry{.ranks = ranks, .job_ranks = job_ranks, .crowded = ranks + daemons > cores};
  const auto count = static_cast<size_t>(std::max(ranks, 1));
  // A rank reads at most 128 KiB for an eager request, and a slice is worth a sync point from 16
  // KiB.
  geometry.eager_bytes = std::min(geometry.eager_bytes, 128 * kKiB / count);
  geometry.chunk_bytes = std::clamp(count * 16 * kKiB, geometry.chunk_bytes, 2 * kMiB);
  // The heaps are all but empty, and yet count against these limits.
  for (const auto resource : {RLIMIT_FSIZE, RLIMIT_AS}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0) {
      const size_t share = limit.rlim_cur / 4 / (count + 1);
      geometry.heap_bytes = std::clamp(std::bit_floor(share), kMiB, geometry.heap_bytes);
    }
  }
  return geometry;
}

Segment::Offsets::Offsets(const Geometry& geometry)
    : bucket_count(std::bit_ceil(geometry.max_in_flight)),
      match_stride(round_up(sizeof(Match) + (geometry.ranks * sizeof(Part)), kCacheLine)),
      record_stride(sizeof(LogRecord) + (geometry.ranks * sizeof(Part))),
      end(round_up(sizeof(Header), kPage)) {
  const auto reserve = [this](size_t bytes) {
    const size_t start = end;
    end += round_up(bytes, kPage);
    return start;
  };
  const auto ranks = static_cast<size_t>(geometry.ranks);
  rank_table = reserve(ranks * sizeof(RankState));
  departures = reserve(geometry.job_ranks * sizeof(std::atomic<bool>));
  buckets = reserve(bucket_count * sizeof(uint32_t));
  chunks = reserve(ranks * kChunksPerRank * geometry.chunk_bytes);
  log = reserve(geometry.max_in_flight * record_stride);
  exchange = reserve(geometry.exchange_bytes);
  matches = reserve(geometry.slots() * match_stride);
  submissions = reserve((ranks + 1) * geometry.slots() * sizeof(Submission));
  eager_buffers = reserve(ranks * geometry.eager_buffer_bytes);
  end = round_up(end, kLargestPage);
}

int Segment::create(const Geometry& geometry, const std::vector<int>& global_ranks) {
  validate(geometry, global_ranks.size());
  const int descriptor = create_memory_file("shoal-generation");
  if (descriptor < 0) {
    throw_errno("cannot create the node's shared memory");
  }
  try {
    const size_t bytes = Offsets(geometry).end + all_heap_bytes(geometry);
    if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0) {
      throw_errno("cannot size the node's shared memory");
    }
    const Segment segment(descriptor, geometry);
    auto* header = new (segment.base_) Header;
    header->format = kFormat;
    header->geometry = geometry;
    for (int local_rank = 0; local_rank < geometry.ranks; ++local_rank) {
      (new (&segment.rank(local_rank)) RankState)->global_rank = global_ranks[local_rank];
    }
    std::ranges::fill(segment.buckets(), kNone);
  } catch (...) {
    close(descriptor);
    throw;
  }
  return descriptor;
}

Segment::Segment(int descriptor) : Segment(descriptor, read_geometry(descriptor)) {}

Segment::Segment(int descriptor, const Geometry& geometry)
    : geometry_(geometry),
      offsets_(geometry),
      mapping_(descriptor, 0, offsets_.end),
      base_(mapping_.data()),
      heaps_(descriptor, offsets_.end, kPage) {
  mapping_.keep_from_children();
  heaps_.keep_from_children();
}

std::byte* Segment::heaps() const {
  std::call_once(heaps_mapped_, [this] { heaps_.grow(all_heap_bytes(geometry_)); });
  header().is_p2p_used.store(true);
  return heaps_.data();
}

uint64_t Segment::slowest_cursor() const {
  uint64_t slowest = std::numeric_limits<uint64_t>::max();
  for (const RankState& state : rank_table()) {
    slowest = std::min(slowest, state.cursor.load());
  }
  return slowest;
}

void Segment::wake_executors(bool urgent) const {
  header().activity.ring();
  if (urgent) {
    for (RankState& state : rank_table()) {
      if (state.callers.load() == 0) {
        state.progress_bell.ring();
      }
    }
  }
}

void Segment::warm_up() const { mapping_.populate(0, offsets_.log); }

void Segment::record_ending(AbortCause cause, int global_rank) const {
  Abort running;
  header().abort.compare_exchange_strong(
      running, {.rank = global_rank, .cause = static_cast<uint32_t>(cause)});
}

void Segment::abort(AbortCause cause, int global_rank) const {
  record_ending(cause, global_rank);
  header().activity.ring();
  header().ended.ring();
  header().cursor_moved.ring();
  for (RankState& state : rank_table()) {
    state.progress_bell.ring();
  }
  ring_mailboxes();
}

bool Segment::wait_for_death(int local_rank) const {
  LifeSign& life = rank(local_rank).life;
  const auto has_news = [&] { return life.was_raised() || aborted(); };
  while (!header().ended.wait(has_news, WaitPolicy::kNone, kNever)) {
  }
  return life.was_raised() && life.wait_for_end();
}

void Segment::note_departure(int global_rank) const {
  departure(global_rank).store(true);
  header().has_departures.store(true);
  ring_mailboxes();
}

void Segment::note_exit(int global_rank) const {
  record_ending(AbortCause::kRankDied, global_rank);
  note_departure(global_rank);
}

std::vector<bool> Segment::departures() const {
  std::vector<bool> departed(header().has_departures.load() ? geometry_.job_ranks : 0);
  for (size_t rank = 0; rank < departed.size(); ++rank) {
    departed[rank] = has_left(static_cast<int>(rank));
  }
  return departed;
}

std::atomic<bool>& Segment::departure(int global_rank) const {
  if (global_rank < 0 || global_rank >= geometry_.job_ranks) {
    throw std::invalid_argument("the job has no rank " + std::to_string(global_rank));
  }
  return at<std::atomic<bool>>(offsets_.departures)[global_rank];
}

void Segment::break_off() const {
  header().is_broken.store(true);
  ring_mailboxes();
}

bool Segment::is_broken() const {
  const auto cause = static_cast<AbortCause>(header().abort.load().cause);
  return cause != AbortCause::kNone &&
         (cause != AbortCause::kRankLeft || header().is_broken.load());
}

void Segment::ring_mailboxes() const {
  for (RankState& state : rank_table()) {
    state.mailbox.ring();
  }
}

std::string Segment::abort_reason() const {
  const Abort abort = header().abort.load();
  const std::string rank = "rank " + std::to_string(abort.rank);
  switch (static_cast<AbortCause>(abort.cause)) {
    case AbortCause::kRankLeft:
      return rank + " has shut down or reached the end of its script";
    case AbortCause::kRankDied:
      return rank + " has died";
    case AbortCause::kDaemonLost:
      return "this node's daemon has died";
    case AbortCause::kNetworkFailed:
      return "the connection between nodes failed on the node of " + rank;
    case AbortCause::kStalled:
      return "the job stalled for longer than its limit";
    case AbortCause::kMemberLost:
      return "a worker or a node has been lost";
    case AbortCause::kNone:
      break;
  }
  return {};
}

}  // namespace shoal
