#include "queue/express.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "kernels/kernels.h"
#include "transfers/scaling.h"

namespace shoal {
namespace {

// A poll takes some tens of nanoseconds. The caller may hold the GIL meanwhile, and the time does
// not count as waiting, so it must stay short.
constexpr int kPolls = 512;

// Takes the lines back from the cores that have read them, while this one does other work.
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

Express::Express(const Segment& segment, int local_rank)
    : segment_(segment),
      local_rank_(local_rank),
      is_open_(!segment.geometry().spans_nodes() && !segment.geometry().crowded),
      sources_(segment.ranks()) {}

// While any request waits in the queue, it may be a peer's part in this one.
bool Express::takes(const Request& request) const {
  return is_open_ && !request.ticket && !request.is_timed &&
         request.bytes <= std::min(ExpressCell::kBytes, segment_.geometry().eager_bytes) &&
         segment_.header().unmatched.load(std::memory_order_relaxed) == 0 && !segment_.aborted();
}

bool Express::run(Request& request) {
  const Signature& signature = request.signature;
  RankState& self = segment_.rank(local_rank_);
  const uint64_t fingerprint = Digest(request.key).add(signature.digest()).low;
  const bool sends = signature.kind != Kind::kBroadcast || signature.root == self.global_rank;

  // A slow rank may still be reading the last round's cells, but not those of the one before.
  ExpressCell& own = self.express[(rounds_ + 1) % 2];
  own.fingerprint = fingerprint;
  own.rows = request.rows;
  own.bytes = sends ? request.bytes : 0;
  std::copy_n(request.input, own.bytes, own.data.begin());
  if (!all_arrive((rounds_ + 1) * segment_.ranks())) {
    return false;
  }
  ++rounds_;
  for (size_t rank = 0; rank < sources_.size(); ++rank) {
    if (cell(rank).fingerprint != fingerprint) {
      return false;
    }
  }
  const size_t part = request.bytes / sources_.size();
  if (signature.kind == Kind::kAllreduce) {
    reduce(request, 0, request.bytes);
  } else if (signature.kind == Kind::kReducescatter) {
    reduce(request, local_rank_ * part, part);
  } else if (signature.kind == Kind::kAlltoall) {
    for (size_t rank = 0; rank < sources_.size(); ++rank) {
      std::copy_n(&cell(rank).data.at(local_rank_ * part), part, request.output + (rank * part));
    }
  } else if (signature.kind != Kind::kBarrier) {
    share(request);
  }
  claim_for_writing(self.express[(rounds_ + 1) % 2], own.bytes);
  const bool lacks_memory = signature.kind == Kind::kAllgather && request.output == nullptr;
  request.status.store(lacks_memory ? Request::Status::kOutOfMemory : Request::Status::kDone,
                       std::memory_order_relaxed);
  return true;
}

bool Express::all_arrive(uint64_t everyone) const {
  Header& header = segment_.header();
  uint64_t arrivals = ++header.express_arrivals;
  for (int poll = 0; arrivals < everyone; ++poll) {
    if (poll < kPolls && header.unmatched.load(std::memory_order_relaxed) == 0) {
      cpu_relax();
      arrivals = header.express_arrivals.load();
    } else if (header.express_arrivals.compare_exchange_strong(arrivals, arrivals - 1)) {
      return false;
    }
  }
  return true;
}

void Express::reduce(Request& request, size_t offset, size_t bytes) {
  for (size_t rank = 0; rank < sources_.size(); ++rank) {
    sources_[rank] = cell(rank).data.data() + offset;
  }
  Reduction reduction = node_reduction(request.signature, segment_.geometry());
  reduction.sources = sources_;
  reduction.outputs = {&request.output, 1};
  reduction.bytes = bytes;
  kernels().reduce(reduction);
}

void Express::share(Request& request) const {
  if (request.signature.kind == Kind::kAllgather) {
    size_t bytes = 0;
    for (size_t rank = 0; rank < sources_.size(); ++rank) {
      bytes += cell(rank).bytes;
      request.gathered_rows += cell(rank).rows;
    }
    request.gathered = Block(bytes);
    request.output = request.gathered.data();
  }
  std::byte* place = request.output;
  for (size_t rank = 0; place != nullptr && rank < sources_.size(); ++rank) {
    place = std::copy_n(cell(rank).data.begin(), cell(rank).bytes, place);
  }
}

}  // namespace shoal
