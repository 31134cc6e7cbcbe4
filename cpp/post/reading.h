#pragma once

#include <cstddef>
#include <vector>

#include "post/counter.h"
#include "post/leg.h"
#include "request/request.h"

namespace shoal {

// Makes one leg's output from its inlets, a parcel's worth at a time. All of them must be open.
class Reading {
 public:
  // Throws Mismatch if the messages' sizes do not fit the output, and std::bad_alloc.
  Reading(Leg& leg, Request& request, Counter& counter);

  // False if it needs parcels that have not come, or would overwrite what has not been sent.
  bool step();
  [[nodiscard]] bool is_done() const { return read_bytes_ == total_bytes_; }

 private:
  void prepare_join(Request& request);
  void prepare_weights();
  bool join();
  bool combine();
  [[nodiscard]] bool counts(const Inlet& inlet) const;
  [[nodiscard]] const std::byte* next_data(const Inlet& inlet) const;
  void pass(Inlet& inlet, size_t bytes) const;

  Leg& leg_;
  Counter& counter_;
  Reduction reduction_;
  size_t total_bytes_ = 0;
  size_t read_bytes_ = 0;
  std::vector<std::byte> scratch_;
  std::vector<double> weights_;
  std::vector<const std::byte*> sources_;
};

}  // namespace shoal
