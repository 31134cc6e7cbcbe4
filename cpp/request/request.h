#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/bell.h"
#include "base/block.h"
#include "base/bytes.h"
#include "kernels/types.h"

namespace shoal {

enum class Kind : uint8_t {
  kAllreduce,
  kBroadcast,
  kAllgather,
  kBarrier,
  // These travel only point to point.
  kNeighborAllreduce,
  kNeighborAllgather,
  kHierarchicalNeighborAllreduce,
  kPairGossip,
  kWindow,
  kAlltoall,
  kReducescatter,
  kSend,
  kTable,
  // What a rank that has joined makes of a request that it cannot take part in.
  kJoin,
};

std::string_view name_of(Kind kind);
constexpr bool reduces(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kReducescatter;
}
// Each rank gets another part.
constexpr bool is_dealt(Kind kind) {
  return kind == Kind::kAlltoall || kind == Kind::kReducescatter;
}

// A shape of any length that can live in shared memory.
class Shape {
 public:
  // Stands for allgather's first dimension, in which ranks may differ.
  static constexpr int64_t kAny = -1;

  void append(int64_t extent) {
    if (dimensions_ < kShown) {
      shown_.at(dimensions_) = extent;
    }
    ++dimensions_;
    digest_.add(static_cast<uint64_t>(extent));
  }
  [[nodiscard]] uint64_t digest() const { return digest_.low; }
  [[nodiscard]] std::string text() const;

 private:
  static constexpr size_t kShown = 8;
  Digest digest_;
  size_t dimensions_ = 0;
  std::array<int64_t, kShown> shown_{};
};

// Everything about a request on which all ranks must agree.
struct Signature {
  Kind kind = Kind::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  int32_t root = 0;
  double prescale = 1;
  double postscale = 1;
  Shape shape;
  // The user's name for the dtype, where a plugin had to hand the data over as another.
  FixedText<62> alias{};

  [[nodiscard]] uint64_t digest() const;
};

// For a signature that has its kind. Returns allgather's rows, of which a scalar counts as one.
size_t set_shape(Signature& signature, std::span<const int64_t> shape);

// The collective, or the dtype, has no such reduction.
class UnsupportedOp : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Throws std::invalid_argument for what no rank could carry out.
void validate(const Signature& signature, int job_ranks);

// A signature as text, one entry for each of its fields. Nodes compare these.
using Properties = std::array<std::string, 7>;
Properties properties_of(const Signature& signature);

// Names the first property in which two ranks differ about `request`, with both values.
std::string describe_mismatch(const std::string& request, const Properties& first, int first_rank,
                              const Properties& second, int second_rank);

struct Deal;

// One rank's part in a collective. From submission until `finished()`, the caller keeps it and the
// memory that it points to alive and unchanged.
struct Request {
  enum class Status : uint8_t { kPending, kDone, kMismatch, kAborted, kOutOfMemory };

  Signature signature;
  std::optional<std::string> name;  // Unnamed requests match by their order.
  const std::byte* input = nullptr;
  std::byte* output = nullptr;  // May equal `input`. Allgather gets `gathered` in its place.
  size_t bytes = 0;
  size_t rows = 0;  // Allgather's first dimension.
  // Set on a delegated request, which has no memory here. It finishes once it has been ordered, and
  // the ticket then comes out of the Outbox.
  std::optional<uint64_t> ticket;
  // If so, its key and number are another rank's.
  bool is_stand_in = false;
  // Whether an engine in this process could work on its memory. It does if that is so on all ranks.
  bool is_lendable = false;
  bool is_opened = false;
  Deal* deal = nullptr;  // What a lendable roll call would have that engine do.

  Block gathered;
  size_t gathered_rows = 0;
  std::vector<size_t> rows_by_source;  // Only for p2p operations.

  // The queue's own bookkeeping.
  Digest key;
  uint64_t number = 0;
  uint32_t slot = 0;
  std::string failure;
  // The two times are noted only if this is set.
  bool is_timed = false;
  uint32_t fused = 1;
  Clock::time_point started_at;
  Clock::time_point finished_at;
  std::atomic<Status> status{Status::kPending};

  [[nodiscard]] bool finished() const { return status.load() != Status::kPending; }
  // Call these before and after each step that moves its data.
  void note_start() {
    if (is_timed && started_at == Clock::time_point()) {
      started_at = Clock::now();
    }
  }
  void note_progress() {
    if (is_timed) {
      finished_at = Clock::now();
    }
  }
  void throw_if_failed() const;
  [[nodiscard]] std::string describe() const;
};

std::invalid_argument name_in_flight(const Request& request);

// How messages refer to a request, such as `allreduce "loss"` or `unnamed broadcast #7`. A number
// of zero is left out.
std::string describe_request(Kind kind, std::optional<std::string_view> name, uint64_t number);

}  // namespace shoal
