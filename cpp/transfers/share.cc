#include "transfers/share.h"

#include <algorithm>
#include <cstring>

#include "kernels/streaming.h"

namespace shoal {
namespace {

size_t sent_bytes(const Plan& plan, size_t request, size_t rank) {
  const Request& ours = *plan.requests[request];
  if (ours.signature.kind == Kind::kBroadcast) {
    return plan.segment.rank_table()[rank].global_rank == ours.signature.root ? ours.bytes : 0;
  }
  return plan.submission(request, rank).summary.bytes;
}

// Where the result goes. For an allgather this is the first moment at which its size is known.
std::byte* prepare_output(const Plan& plan, size_t request) {
  Request& ours = *plan.requests[request];
  if (ours.signature.kind != Kind::kAllgather) {
    return ours.output;
  }
  size_t bytes = 0;
  for (size_t rank = 0; rank < plan.ranks(); ++rank) {
    bytes += sent_bytes(plan, request, rank);
    ours.gathered_rows += plan.submission(request, rank).rows;
  }
  ours.gathered = Block(bytes);
  return ours.gathered.data();
}

}  // namespace

StreamedShare::StreamedShare(const Plan& plan, uint64_t first_chunk)
    : plan_(plan),
      first_chunk_(first_chunk),
      chunk_bytes_(plan.segment.geometry().chunk_bytes),
      senders_(plan.ranks()) {
  for (size_t request = 0; request < plan.requests.size(); ++request) {
    std::byte* destination = prepare_output(plan, request);
    for (size_t rank = 0; rank < plan.ranks(); ++rank) {
      const size_t bytes = sent_bytes(plan, request, rank);
      senders_[rank].stream.append(bytes);
      senders_[rank].destinations.push_back(destination);
      destination = destination == nullptr ? nullptr : destination + bytes;
    }
  }
  for (const Sender& sender : senders_) {
    chunks_ = std::max(chunks_, ceil_div(sender.stream.size(), chunk_bytes_));
  }
}

void StreamedShare::run_step(size_t step) {
  if (step < chunks_) {
    stage(step);
  }
  for (size_t distance = 1; step > 0 && distance < plan_.ranks(); ++distance) {
    collect(step - 1, (plan_.me + distance) % plan_.ranks());
  }
}

void StreamedShare::stage(size_t chunk) const {
  const Sender& us = senders_[plan_.me];
  const size_t begin = chunk * chunk_bytes_;
  std::byte* buffer = plan_.segment.chunk(plan_.me, first_chunk_ + chunk);
  us.stream.for_each_piece(begin, begin + chunk_bytes_, [&](const Stream::Piece& piece) {
    const std::byte* input = plan_.requests[piece.tensor]->input;
    std::byte* destination = us.destinations[piece.tensor];
    if (plan_.ranks() > 1) {
      std::memcpy(buffer + (piece.in_stream - begin), input + piece.in_tensor, piece.bytes);
    }
    if (destination != nullptr && destination != input) {
      copy_to_output(destination + piece.in_tensor, input + piece.in_tensor, piece.bytes,
                     us.stream.size());
    }
  });
}

void StreamedShare::collect(size_t chunk, size_t rank) const {
  const Sender& sender = senders_[rank];
  const size_t begin = chunk * chunk_bytes_;
  const std::byte* buffer = plan_.segment.chunk(rank, first_chunk_ + chunk);
  sender.stream.for_each_piece(begin, begin + chunk_bytes_, [&](const Stream::Piece& piece) {
    if (std::byte* destination = sender.destinations[piece.tensor]) {
      copy_to_output(destination + piece.in_tensor, buffer + (piece.in_stream - begin), piece.bytes,
                     sender.stream.size());
    }
  });
}

void eager_share(const Plan& plan, size_t request) {
  std::byte* destination = prepare_output(plan, request);
  for (size_t rank = 0; destination != nullptr && rank < plan.ranks(); ++rank) {
    const size_t bytes = sent_bytes(plan, request, rank);
    std::memcpy(destination,
                plan.segment.eager_buffer(rank) + plan.part(request, rank).eager_offset, bytes);
    destination += bytes;
  }
}

}  // namespace shoal
