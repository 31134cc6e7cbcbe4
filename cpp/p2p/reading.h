#pragma once

#include <cstddef>
#include <vector>

#include "p2p/endpoint.h"
#include "p2p/round.h"
#include "request/request.h"

namespace shoal {

// Makes one round's output from its inputs, a chunk's worth at a time. All of them must be open.
class Reading {
 public:
  // Throws Mismatch if the messages' sizes do not fit the output, and std::bad_alloc.
  Reading(Round& round, Request& request, Endpoint& endpoint);

  // False if it needs chunks that have not come, or would overwrite what has not been sent.
  bool step();
  [[nodiscard]] bool is_done() const { return read_bytes_ == total_bytes_; }

 private:
  void prepare_concatenation(Request& request);
  void prepare_weights();
  bool concatenate();
  bool combine();
  [[nodiscard]] bool counts(const Input& input) const;
  [[nodiscard]] const std::byte* next_data(const Input& input) const;
  void pass(Input& input, size_t bytes) const;

  Round& round_;
  Endpoint& endpoint_;
  Reduction reduction_;
  size_t total_bytes_ = 0;
  size_t read_bytes_ = 0;
  std::vector<std::byte> scratch_;
  std::vector<double> weights_;
  std::vector<const std::byte*> sources_;
};

}  // namespace shoal
