#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "p2p/chunk.h"
#include "p2p/matcher.h"
#include "request/deal.h"

namespace shoal {

// One message to send. The sender may be among its recipients, which costs no copy.
struct Outgoing {
  const std::byte* data = nullptr;
  size_t bytes = 0;
  size_t rows = 0;
  std::vector<Recipient> recipients;
  // If not empty, the recipient's daemon gets the message, with this note.
  std::string request;

  // The operation's own bookkeeping.
  uint64_t serial = 0;
  size_t sent_bytes = 0;
  size_t chunks_out = 0;
};

// One message to receive.
struct Input {
  int rank = 0;
  double weight = 1;

  // The operation's own bookkeeping.
  std::shared_ptr<Incoming> message{};
  const std::byte* own_data = nullptr;
  size_t read_bytes = 0;
  size_t in_output = 0;
};

// One round of an operation: messages to send, and what to make of those that it receives.
struct Round {
  enum class Mode : uint8_t {
    kConcatenate,  // One after another. With no output, into the request's `gathered`.
    kMix,          // The sum, by the inputs' weights times the senders'.
    kReduce,       // As the request's signature says.
  };

  std::vector<Outgoing> messages;
  std::vector<Input> inputs;
  Mode mode = Mode::kConcatenate;
  // Unless the mode is kConcatenate, it may be the memory of one of the messages.
  std::byte* output = nullptr;
  size_t output_bytes = 0;
};

// Nothing unless an engine could do the same: one part for each rank of the job and one from each,
// in their order, with at least so many bytes to send, none of which the result overwrites.
std::optional<Deal> as_deal(const Round& round, const Signature& signature, int own_rank,
                            int job_ranks, size_t least_bytes);

}  // namespace shoal
