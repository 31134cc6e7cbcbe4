#include "post/reading.h"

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

Reading::Reading(Leg& leg, Request& request, Counter& counter) : leg_(leg), counter_(counter) {
  if (leg.mode == Leg::Mode::kJoin) {
    prepare_join(request);
    return;
  }
  total_bytes_ = leg.output_bytes;
  for (const Inlet& inlet : leg.inlets) {
    if (const size_t sent = inlet.message->total_bytes; sent != total_bytes_) {
      refuse(request, "rank " + std::to_string(inlet.rank), sent, total_bytes_);
    }
  }
  const Signature& signature = request.signature;
  reduction_.dtype = signature.dtype;
  if (leg.mode == Leg::Mode::kMix) {
    prepare_weights();
    return;
  }
  reduction_.op = signature.op;
  reduction_.prescale = signature.prescale;
  reduction_.postscale = signature.postscale;
  if (signature.op == ReduceOp::kAverage) {
    reduction_.divisor = static_cast<int>(leg.inlets.size());
  }
}

void Reading::prepare_join(Request& request) {
  for (Inlet& inlet : leg_.inlets) {
    inlet.in_output = total_bytes_;
    total_bytes_ += inlet.message->total_bytes;
  }
  if (leg_.output != nullptr) {
    if (total_bytes_ != leg_.output_bytes) {
      refuse(request, "the ranks", total_bytes_, leg_.output_bytes);
    }
    return;
  }
  request.gathered = Block(total_bytes_);
  leg_.output = request.gathered.data();
  if (leg_.output == nullptr) {
    throw std::bad_alloc();
  }
  request.gathered_rows = 0;
  request.rows_by_source.clear();
  for (const Inlet& inlet : leg_.inlets) {
    request.gathered_rows += request.rows_by_source.emplace_back(inlet.message->rows);
  }
}

void Reading::prepare_weights() {
  for (Inlet& inlet : leg_.inlets) {
    inlet.weight *= inlet.message->weight;
    if (counts(inlet)) {
      weights_.push_back(inlet.weight);
    }
  }
  reduction_.weights = weights_;
}

bool Reading::step() { return !is_done() && (leg_.mode == Leg::Mode::kJoin ? join() : combine()); }

bool Reading::join() {
  const size_t before = read_bytes_;
  for (Inlet& inlet : leg_.inlets) {
    const size_t bytes = std::min(kParcelBytes, inlet.message->total_bytes - inlet.read_bytes);
    if (const std::byte* data = bytes > 0 ? next_data(inlet) : nullptr) {
      if (std::byte* place = leg_.output + inlet.in_output + inlet.read_bytes; place != data) {
        copy_to_output(place, data, bytes, total_bytes_);
      }
      pass(inlet, bytes);
      read_bytes_ += bytes;
    }
  }
  return read_bytes_ > before;
}

bool Reading::combine() {
  const size_t bytes = std::min(kParcelBytes, total_bytes_ - read_bytes_);
  for (const Outgoing& message : leg_.messages) {
    if (message.data == leg_.output && message.bytes > message.sent_bytes &&
        message.sent_bytes < read_bytes_ + bytes) {
      return false;
    }
  }
  sources_.clear();
  for (const Inlet& inlet : leg_.inlets) {
    const std::byte* data = next_data(inlet);
    if (data == nullptr) {
      return false;
    }
    if (counts(inlet)) {
      sources_.push_back(data);
    }
  }
  std::byte* const place = leg_.output + read_bytes_;
  const bool streams = total_bytes_ >= kBeyondCache && std::ranges::count(sources_, place) == 0;
  if (streams && scratch_.empty()) {
    scratch_.resize(kParcelBytes);
  }
  std::byte* output = streams ? scratch_.data() : place;
  Reduction reduction = reduction_;
  reduction.sources = sources_;
  reduction.outputs = {&output, 1};
  reduction.bytes = bytes;
  (leg_.mode == Leg::Mode::kMix ? kernels().mix : kernels().reduce)(reduction);
  if (streams) {
    copy_past_cache(place, output, bytes);
  }
  for (Inlet& inlet : leg_.inlets) {
    pass(inlet, bytes);
  }
  read_bytes_ += bytes;
  return true;
}

// A peer with no weight must not turn the sum into NaN by sending an infinity.
bool Reading::counts(const Inlet& inlet) const {
  return inlet.weight != 0 || &inlet == &leg_.inlets.front();
}

const std::byte* Reading::next_data(const Inlet& inlet) const {
  if (inlet.own_data != nullptr) {
    return inlet.own_data + inlet.read_bytes;
  }
  const auto& parcels = inlet.message->parcels;
  return parcels.empty() ? nullptr : counter_.data(*parcels.front());
}

void Reading::pass(Inlet& inlet, size_t bytes) const {
  inlet.read_bytes += bytes;
  if (inlet.own_data == nullptr) {
    counter_.release(*inlet.message->parcels.front());
    inlet.message->parcels.pop_front();
  }
}

}  // namespace shoal
