#include "queue/express.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "kernels/kernels.h"
#include "transfers/scaling.h"

namespace shoal {
namespace {

// Asks for the lines as their only owner, and does not wait for them.
void claim_for_writing(const ExpressCell& cell, size_t bytes) {
  const auto* start = reinterpret_cast<const char*>(&cell);
  for (size_t at = 0; at < offsetof(ExpressCell, data) + bytes; at += kCacheLine) {
#ifdef __x86_64__
    // The builtin would only read, unless the whole build required this instruction.
    asm volatile("prefetchw %0" : : "m"(start[at]));
#else
    __builtin_prefetch(start + at, 1);
#endif
  }
}

}  // namespace

Express::Express(const Segment& segment, int local_rank, uint64_t polls)
    : segment_(segment),
      local_rank_(local_rank),
      polls_(polls),
      is_open_(!segment.geometry().spans_nodes() && !segment.geometry().crowded),
      parts_(segment.ranks()) {}

// While any request waits in the queue, it may be a peer's part in this one.
bool Express::takes(const Request& request) const {
  return is_open_ && !request.ticket && !request.is_timed &&
         request.bytes <= std::min(ExpressCell::kBytes, segment_.geometry().eager_bytes) &&
         segment_.header().unmatched.load(std::memory_order_relaxed) == 0 && !segment_.aborted();
}

bool Express::run(Request& request) {
  const uint64_t fingerprint = Digest(request.key).add(request.signature.digest()).low;
  const size_t sent = post(request, fingerprint);
  if (!all_arrive((rounds_ + 1) * parts_.size())) {
    return false;
  }
  ++rounds_;
  if (is_pair()) {
    claim_for_writing(cell(local_rank_, rounds_ + 1), sent);
  }
  if (!find_parts(request, fingerprint)) {
    return false;
  }
  const Kind kind = request.signature.kind;
  if (reduces(kind)) {
    reduce(request);
  } else if (kind != Kind::kBarrier) {
    concatenate(request);
  }
  if (!is_pair()) {
    claim_for_writing(cell(local_rank_, rounds_ + 1), sent);
  }
  const bool lacks_memory = kind == Kind::kAllgather && request.output == nullptr;
  request.status.store(lacks_memory ? Request::Status::kOutOfMemory : Request::Status::kDone,
                       std::memory_order_relaxed);
  return true;
}

// A slow rank may still be reading the last round's cells, but not those of the one before. In a
// pair, each writes where it has just read: a line then moves once a round, instead of being
// shared first and taken back later.
ExpressCell& Express::cell(size_t rank, uint64_t round) const {
  return is_pair() ? segment_.rank_table()[(rank + round) % 2].express[0]
                   : segment_.rank_table()[rank].express[round % 2];
}

// Returns how many bytes that took. What a rank deals to itself is left out.
size_t Express::post(const Request& request, uint64_t fingerprint) const {
  const Signature& signature = request.signature;
  const bool is_silent = signature.kind == Kind::kBroadcast &&
                         signature.root != segment_.rank_table()[local_rank_].global_rank;
  const size_t bytes = is_silent ? 0 : request.bytes;
  const size_t kept = is_dealt(signature.kind) ? bytes / parts_.size() : 0;
  const size_t before = local_rank_ * kept;

  ExpressCell& own = cell(local_rank_, rounds_ + 1);
  own.fingerprint = fingerprint;
  own.rows = request.rows;
  own.bytes = bytes - kept;
  std::copy_n(request.input, before, own.data.data());
  std::copy_n(request.input + before + kept, bytes - before - kept, own.data.data() + before);
  return bytes - kept;
}

bool Express::all_arrive(uint64_t everyone) const {
  Header& header = segment_.header();
  uint64_t arrivals = ++header.express_arrivals;
  for (uint64_t poll = 0; arrivals < everyone; ++poll) {
    if (poll < polls_ && header.unmatched.load(std::memory_order_relaxed) == 0) {
      cpu_relax();
      arrivals = header.express_arrivals.load();
    } else if (header.express_arrivals.compare_exchange_strong(arrivals, arrivals - 1)) {
      return false;
    }
  }
  return true;
}

// False if the requests differ. This rank's own cell may be a peer's by now, and is not read.
bool Express::find_parts(const Request& request, uint64_t fingerprint) {
  const size_t dealt = is_dealt(request.signature.kind) ? request.bytes / parts_.size() : 0;
  for (size_t rank = 0; rank < parts_.size(); ++rank) {
    const ExpressCell& theirs = cell(rank, rounds_);
    if (rank == local_rank_) {
      parts_[rank] = request.input + (local_rank_ * dealt);
    } else if (theirs.fingerprint == fingerprint) {
      parts_[rank] = theirs.data.data() + ((local_rank_ - (rank < local_rank_ ? 1 : 0)) * dealt);
    } else {
      return false;
    }
  }
  return true;
}

void Express::reduce(Request& request) const {
  Reduction reduction = node_reduction(request.signature, segment_.geometry());
  reduction.sources = parts_;
  reduction.outputs = {&request.output, 1};
  reduction.bytes = request.bytes / (is_dealt(request.signature.kind) ? parts_.size() : 1);
  kernels().reduce(reduction);
}

// A broadcast's only part is the root's.
void Express::concatenate(Request& request) const {
  const Signature& signature = request.signature;
  const auto bytes_of = [&](size_t rank) -> size_t {
    if (signature.kind == Kind::kAlltoall) {
      return request.bytes / parts_.size();
    }
    if (signature.kind == Kind::kBroadcast) {
      return segment_.rank_table()[rank].global_rank == signature.root ? request.bytes : 0;
    }
    return rank == local_rank_ ? request.bytes : cell(rank, rounds_).bytes;
  };
  if (signature.kind == Kind::kAllgather) {
    size_t bytes = 0;
    for (size_t rank = 0; rank < parts_.size(); ++rank) {
      bytes += bytes_of(rank);
      request.gathered_rows += rank == local_rank_ ? request.rows : cell(rank, rounds_).rows;
    }
    request.gathered = Block(bytes);
    request.output = request.gathered.data();
  }
  std::byte* place = request.output;
  for (size_t rank = 0; place != nullptr && rank < parts_.size(); ++rank) {
    if (place != parts_[rank]) {
      std::copy_n(parts_[rank], bytes_of(rank), place);
    }
    place += bytes_of(rank);
  }
}

}  // namespace shoal
