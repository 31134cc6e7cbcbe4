#include "transfers/allreduce.h"

#include <algorithm>
#include <cstring>

namespace shoal {

StreamedAllreduce::StreamedAllreduce(const Plan& plan, uint64_t first_chunk)
    : plan_(plan),
      first_chunk_(first_chunk),
      chunk_bytes_(plan.segment.geometry().chunk_bytes),
      sources_(plan.ranks()) {
  for (const Request* request : plan.requests) {
    stream_.append(request->bytes);
  }
  chunks_ = ceil_div(stream_.size(), chunk_bytes_);
}

void StreamedAllreduce::run_step(size_t step) {
  if (step >= 2) {
    collect(step - 2);
  }
  if (step >= 1 && step <= chunks_) {
    reduce_own_slice(step - 1);
  }
  if (step < chunks_) {
    stage(step);
  }
}

void StreamedAllreduce::stage(size_t chunk) const {
  const auto copy_in = [&](const Stream::Piece& piece) {
    const std::byte* input = plan_.requests[piece.tensor]->input + piece.in_tensor;
    std::memcpy(buffered(plan_.me, chunk, piece), input, piece.bytes);
  };
  stream_.for_each_piece(slice_start(chunk, 0), slice_start(chunk, plan_.me), copy_in);
  stream_.for_each_piece(slice_start(chunk, plan_.me + 1), slice_start(chunk, plan_.ranks()),
                         copy_in);
}

void StreamedAllreduce::reduce_own_slice(size_t chunk) {
  const auto reduce_piece = [&](const Stream::Piece& piece) {
    const Request& request = *plan_.requests[piece.tensor];
    for (size_t rank = 0; rank < plan_.ranks(); ++rank) {
      sources_[rank] = buffered(rank, chunk, piece);
    }
    sources_[plan_.me] = request.input + piece.in_tensor;
    Reduction reduction = plan_.reduction(piece.tensor);
    reduction.sources = sources_;
    reduction.output = request.output + piece.in_tensor;
    reduction.mirror = plan_.ranks() > 1 ? buffered(next(plan_.me), chunk, piece) : nullptr;
    reduction.bytes = piece.bytes;
    reduce(reduction);
  };
  stream_.for_each_piece(slice_start(chunk, plan_.me), slice_start(chunk, plan_.me + 1),
                         reduce_piece);
}

void StreamedAllreduce::collect(size_t chunk) const {
  for (size_t rank = next(plan_.me); rank != plan_.me; rank = next(rank)) {
    stream_.for_each_piece(
        slice_start(chunk, rank), slice_start(chunk, rank + 1), [&](const Stream::Piece& piece) {
          std::byte* output = plan_.requests[piece.tensor]->output + piece.in_tensor;
          std::memcpy(output, buffered(next(rank), chunk, piece), piece.bytes);
        });
  }
}

size_t StreamedAllreduce::slice_start(size_t chunk, size_t rank) const {
  const size_t begin = chunk * chunk_bytes_;
  const size_t bytes = std::min(chunk_bytes_, stream_.size() - begin);
  return begin + std::min(bytes, rank * round_up(ceil_div(bytes, plan_.ranks()), kCacheLine));
}

std::byte* StreamedAllreduce::buffered(size_t rank, size_t chunk,
                                       const Stream::Piece& piece) const {
  return plan_.segment.chunk(rank, first_chunk_ + chunk) +
         (piece.in_stream - (chunk * chunk_bytes_));
}

void eager_allreduce(const Plan& plan, size_t request, std::vector<const std::byte*>& sources) {
  sources.clear();
  for (size_t rank = 0; rank < plan.ranks(); ++rank) {
    sources.push_back(plan.segment.stash(rank) + plan.part(request, rank).stash_offset);
  }
  Reduction reduction = plan.reduction(request);
  reduction.sources = sources;
  reduction.output = plan.requests[request]->output;
  reduction.bytes = plan.requests[request]->bytes;
  reduce(reduction);
}

}  // namespace shoal
