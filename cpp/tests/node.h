#pragma once

#include <doctest/doctest.h>
#include <unistd.h>

#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gateway/gateway.h"
#include "queue/queue.h"

namespace shoal::testing {

// Small enough that a few hundred bytes stream, fill the eager buffer, and wrap the log around.
inline Geometry tiny(int ranks) {
  return {.ranks = ranks,
          .job_ranks = ranks,
          .crowded = true,
          .max_in_flight = 16,
          .chunk_bytes = 256,
          .eager_bytes = 128,
          .eager_buffer_bytes = 512,
          .fusion_bytes = 4096};
}

inline Clock::time_point soon() { return Clock::now() + std::chrono::milliseconds(5); }
inline Clock::time_point at_the_latest() { return Clock::now() + std::chrono::seconds(30); }

// A request on int32 values that owns its memory.
struct Tensor {
  Tensor(Kind kind, std::optional<std::string> name, std::vector<int32_t> initial)
      : values(std::move(initial)) {
    request.name = std::move(name);
    request.signature.kind = kind;
    request.signature.dtype = DType::kInt32;
    request.signature.shape.append(kind == Kind::kAllgather ? Shape::kAny : std::ssize(values));
    request.input = request.output = reinterpret_cast<std::byte*>(values.data());
    request.bytes = values.size() * sizeof(int32_t);
    request.rows = values.size();
  }

  [[nodiscard]] std::vector<int32_t> result() const {
    request.throw_if_failed();
    if (request.signature.kind != Kind::kAllgather) {
      return values;
    }
    const auto* gathered = reinterpret_cast<const int32_t*>(request.gathered.data());
    return {gathered, gathered + request.gathered_rows};
  }

  std::vector<int32_t> values;
  Request request;
};

inline Tensor sum_of(std::optional<std::string> name, size_t count, int32_t value) {
  return {Kind::kAllreduce, std::move(name), std::vector<int32_t>(count, value)};
}

// All ranks in one process. They share one mapping, since ThreadSanitizer knows memory by address.
class Node {
 public:
  explicit Node(const Geometry& geometry, int doorbell = -1) {
    std::vector<int> ranks(geometry.ranks);
    std::iota(ranks.begin(), ranks.end(), 0);
    const int descriptor = Segment::create(geometry, ranks);
    segment_ = std::make_shared<Segment>(descriptor);
    close(descriptor);
    for (const int rank : ranks) {
      queues_.push_back(std::make_unique<Queue>(segment_, rank, doorbell));
    }
  }

  Queue& operator[](int rank) { return *queues_[rank]; }
  [[nodiscard]] const Segment& segment() const { return *segment_; }
  [[nodiscard]] Gateway gateway() const { return Gateway(segment_); }

  std::vector<int32_t> finish(int rank, Tensor& tensor) {
    REQUIRE((*this)[rank].wait(tensor.request, at_the_latest()));
    return tensor.result();
  }

  template <typename Body>
  void on_every_rank(Body body) {
    std::vector<std::jthread> threads;
    threads.reserve(queues_.size());
    for (int rank = 0; rank < segment_->ranks(); ++rank) {
      threads.emplace_back(body, rank);
    }
  }

 private:
  std::shared_ptr<const Segment> segment_;
  std::vector<std::unique_ptr<Queue>> queues_;
};

}  // namespace shoal::testing
