#include "transfers/allreduce.h"

#include <algorithm>
#include <cstring>

namespace shoal {

StreamedAllreduce::StreamedAllreduce(const Plan& plan, uint64_t first_chunk)
    : plan_(plan),
      first_chunk_(first_chunk),
      chunk_bytes_(plan.segment.geometry().chunk_bytes),
      keeps_result_(!plan.segment.geometry().spans_nodes()),
      sources_(plan.ranks()),
      outputs_(plan.ranks()) {
  for (size_t index = 0; index < plan.requests.size(); ++index) {
    const Request& request = *plan.requests[index];
    if (keeps_result_) {
      stream_.append(request.bytes);
      operands_.push_back({.input = request.input, .output = request.output});
    } else {
      const Window& window = plan.window(index);
      stream_.append(window.bytes);
      operands_.push_back({.input = request.input + window.offset,
                           .output = plan.segment.exchange() + window.in_exchange});
    }
  }
  chunks_ = ceil_div(stream_.size(), chunk_bytes_);
}

template <typename Visit>
void StreamedAllreduce::for_each_foreign_piece(size_t chunk, Visit visit) const {
  stream_.for_each_piece(slice_start(chunk, 0), slice_start(chunk, plan_.me), visit);
  stream_.for_each_piece(slice_start(chunk, plan_.me + 1), slice_start(chunk, plan_.ranks()),
                         visit);
}

void StreamedAllreduce::run_step(size_t step) {
  const bool collects = keeps_result_ && step >= 2;
  const bool stages = step < chunks_;
  if (!collects || !stages || !collect_and_stage_at_once(step - 2, step)) {
    if (collects) {
      collect(step - 2);
    }
    if (stages) {
      stage(step);
    }
  }
  if (step >= 1 && step <= chunks_) {
    reduce_own_slice(step - 1);
  }
}

// The two chunks share a buffer. If both lie wholly inside one tensor, their pieces line up.
bool StreamedAllreduce::collect_and_stage_at_once(size_t collected, size_t staged) const {
  if (!stream_.is_one_piece(collected * chunk_bytes_, (staged + 1) * chunk_bytes_)) {
    return false;
  }
  const size_t distance = (staged - collected) * chunk_bytes_;
  for_each_foreign_piece(collected, [&](const Stream::Piece& piece) {
    const Operand& operand = operands_[piece.tensor];
    kernels().exchange({.outgoing = operand.output + piece.in_tensor,
                        .buffer = buffered(plan_.me, collected, piece),
                        .incoming = operand.input + piece.in_tensor + distance,
                        .bytes = piece.bytes});
  });
  return true;
}

void StreamedAllreduce::collect(size_t chunk) const {
  for_each_foreign_piece(chunk, [&](const Stream::Piece& piece) {
    std::byte* output = operands_[piece.tensor].output + piece.in_tensor;
    std::memcpy(output, buffered(plan_.me, chunk, piece), piece.bytes);
  });
}

void StreamedAllreduce::stage(size_t chunk) const {
  for_each_foreign_piece(chunk, [&](const Stream::Piece& piece) {
    const std::byte* input = operands_[piece.tensor].input + piece.in_tensor;
    std::memcpy(buffered(plan_.me, chunk, piece), input, piece.bytes);
  });
}

void StreamedAllreduce::reduce_own_slice(size_t chunk) {
  const auto reduce_piece = [&](const Stream::Piece& piece) {
    const Operand& operand = operands_[piece.tensor];
    for (size_t rank = 0; rank < plan_.ranks(); ++rank) {
      sources_[rank] = outputs_[rank] = buffered(rank, chunk, piece);
    }
    sources_[plan_.me] = operand.input + piece.in_tensor;
    outputs_[plan_.me] = operand.output + piece.in_tensor;
    Reduction reduction = plan_.reduction(piece.tensor);
    reduction.sources = sources_;
    reduction.outputs = keeps_result_ ? outputs_ : std::span(outputs_).subspan(plan_.me, 1);
    reduction.bytes = piece.bytes;
    kernels().reduce(reduction);
  };
  stream_.for_each_piece(slice_start(chunk, plan_.me), slice_start(chunk, plan_.me + 1),
                         reduce_piece);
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
    sources.push_back(plan.segment.eager_buffer(rank) + plan.part(request, rank).eager_offset);
  }
  Reduction reduction = plan.reduction(request);
  reduction.sources = sources;
  reduction.outputs = {&plan.requests[request]->output, 1};
  reduction.bytes = plan.requests[request]->bytes;
  kernels().reduce(reduction);
}

}  // namespace shoal
