#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "transfers/plan.h"

// Allgather and broadcast are one operation: each rank ends up with what every rank sent, in rank
// order. In a broadcast, all but the root send nothing.

namespace shoal {

// Each rank has a stream of its own. In each step it stages one chunk of that, and collects the
// chunks that the others staged in the step before.
class StreamedShare final : public Transfer {
 public:
  StreamedShare(const Plan& plan, uint64_t first_chunk);

  [[nodiscard]] size_t chunks() const override { return chunks_; }
  [[nodiscard]] size_t steps() const override { return chunks_ + 1; }
  void run_step(size_t step) override;

 private:
  struct Sender {
    Stream stream;
    std::vector<std::byte*> destinations;  // Null where the result could not be allocated.
  };

  void stage(size_t chunk) const;
  void collect(size_t chunk, size_t rank) const;

  Plan plan_;
  uint64_t first_chunk_;
  size_t chunk_bytes_;
  size_t chunks_ = 0;
  std::vector<Sender> senders_;
};

// Copies out a request whose inputs all lie in the ranks' eager buffers.
void eager_share(const Plan& plan, size_t request);

}  // namespace shoal
