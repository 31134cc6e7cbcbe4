#include "p2p/reading.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <string>

#include "base/errors.h"
#include "kernels/streaming.h"

namespace shoal {
namespace {

[[noreturn]] void refuse(const Request& request, const std::string& who, size_t sent, size_t room) {
  throw Mismatch("ranks disagree about " + request.describe() + ": " + who + " sent " +
                 std::to_string(sent) + " bytes, but " + std::to_string(room) + " were expected");
}

}  // namespace

Reading::Reading(Round& round, Request& request, Endpoint& endpoint)
    : round_(round), endpoint_(endpoint) {
  if (round.mode == Round::Mode::kConcatenate) {
    prepare_concatenation(request);
    return;
  }
  total_bytes_ = round.output_bytes;
  for (const Input& input : round.inputs) {
    if (const size_t sent = input.message->total_bytes; sent != total_bytes_) {
      refuse(request, "rank " + std::to_string(input.rank), sent, total_bytes_);
    }
  }
  const Signature& signature = request.signature;
  reduction_.dtype = signature.dtype;
  if (round.mode == Round::Mode::kMix) {
    prepare_weights();
    return;
  }
  reduction_.op = signature.op;
  reduction_.prescale = signature.prescale;
  reduction_.postscale = signature.postscale;
  if (signature.op == ReduceOp::kAverage) {
    reduction_.divisor = static_cast<int>(round.inputs.size());
  }
}

void Reading::prepare_concatenation(Request& request) {
  for (Input& input : round_.inputs) {
    input.in_output = total_bytes_;
    total_bytes_ += input.message->total_bytes;
  }
  if (round_.output != nullptr) {
    if (total_bytes_ != round_.output_bytes) {
      refuse(request, "the ranks", total_bytes_, round_.output_bytes);
    }
    return;
  }
  request.gathered = Block(total_bytes_);
  round_.output = request.gathered.data();
  if (round_.output == nullptr) {
    throw std::bad_alloc();
  }
  request.gathered_rows = 0;
  request.rows_by_source.clear();
  for (const Input& input : round_.inputs) {
    request.gathered_rows += request.rows_by_source.emplace_back(input.message->rows);
  }
}

void Reading::prepare_weights() {
  for (Input& input : round_.inputs) {
    input.weight *= input.message->weight;
    if (counts(input)) {
      weights_.push_back(input.weight);
    }
  }
  reduction_.weights = weights_;
}

bool Reading::step() {
  return !is_done() && (round_.mode == Round::Mode::kConcatenate ? concatenate() : combine());
}

bool Reading::concatenate() {
  const size_t before = read_bytes_;
  for (Input& input : round_.inputs) {
    const size_t bytes = std::min(kP2pChunkBytes, input.message->total_bytes - input.read_bytes);
    if (const std::byte* data = bytes > 0 ? next_data(input) : nullptr) {
      if (std::byte* place = round_.output + input.in_output + input.read_bytes; place != data) {
        copy_to_output(place, data, bytes, total_bytes_);
      }
      pass(input, bytes);
      read_bytes_ += bytes;
    }
  }
  return read_bytes_ > before;
}

bool Reading::combine() {
  const size_t bytes = std::min(kP2pChunkBytes, total_bytes_ - read_bytes_);
  for (const Outgoing& message : round_.messages) {
    if (message.data == round_.output && message.bytes > message.sent_bytes &&
        message.sent_bytes < read_bytes_ + bytes) {
      return false;
    }
  }
  sources_.clear();
  for (const Input& input : round_.inputs) {
    const std::byte* data = next_data(input);
    if (data == nullptr) {
      return false;
    }
    if (counts(input)) {
      sources_.push_back(data);
    }
  }
  std::byte* const place = round_.output + read_bytes_;
  const bool streams = total_bytes_ >= kBeyondCache && std::ranges::count(sources_, place) == 0;
  if (streams && scratch_.empty()) {
    scratch_.resize(kP2pChunkBytes);
  }
  std::byte* output = streams ? scratch_.data() : place;
  Reduction reduction = reduction_;
  reduction.sources = sources_;
  reduction.outputs = {&output, 1};
  reduction.bytes = bytes;
  (round_.mode == Round::Mode::kMix ? kernels().mix : kernels().reduce)(reduction);
  if (streams) {
    copy_past_cache(place, output, bytes);
  }
  for (Input& input : round_.inputs) {
    pass(input, bytes);
  }
  read_bytes_ += bytes;
  return true;
}

// A peer with no weight must not turn the sum into NaN by sending an infinity.
bool Reading::counts(const Input& input) const {
  return input.weight != 0 || &input == &round_.inputs.front();
}

const std::byte* Reading::next_data(const Input& input) const {
  if (input.own_data != nullptr) {
    return input.own_data + input.read_bytes;
  }
  const auto& chunks = input.message->chunks;
  return chunks.empty() ? nullptr : endpoint_.data(*chunks.front());
}

void Reading::pass(Input& input, size_t bytes) const {
  input.read_bytes += bytes;
  if (input.own_data == nullptr) {
    endpoint_.release(*input.message->chunks.front());
    input.message->chunks.pop_front();
  }
}

}  // namespace shoal
