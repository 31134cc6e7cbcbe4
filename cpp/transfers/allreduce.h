#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "transfers/plan.h"

namespace shoal {

// The stream is cut into chunks, and each chunk into one slice per rank. A chunk passes through
// three stages, one step apart, while the following chunks pass through the earlier ones:
//
//   stage    each rank copies the slices that are not its own into its chunk buffer;
//   reduce   each rank reduces its own slice, from its input and the others' buffers, and writes
//            the result back over all of them;
//   collect  each rank copies the other slices' results out of its own buffer.
//
// Each cache line of a buffer is thus read and rewritten by one core and then by another. That is
// about twice as fast as keeping inputs and results in separate lines.
//
// In a job that spans nodes, results go to the exchange instead, and nothing is collected.
class StreamedAllreduce final : public Transfer {
 public:
  StreamedAllreduce(const Plan& plan, uint64_t first_chunk);

  [[nodiscard]] size_t chunks() const override { return chunks_; }
  [[nodiscard]] size_t steps() const override { return chunks_ + (keeps_result_ ? 2 : 1); }
  void run_step(size_t step) override;

 private:
  struct Operand {
    const std::byte* input;
    std::byte* output;
  };

  [[nodiscard]] bool collect_and_stage_at_once(size_t collected, size_t staged) const;
  void collect(size_t chunk) const;
  void stage(size_t chunk) const;
  void reduce_own_slice(size_t chunk);

  template <typename Visit>
  void for_each_foreign_piece(size_t chunk, Visit visit) const;
  [[nodiscard]] size_t slice_start(size_t chunk, size_t rank) const;
  [[nodiscard]] std::byte* buffered(size_t rank, size_t chunk, const Stream::Piece& piece) const;

  Plan plan_;
  uint64_t first_chunk_;
  size_t chunk_bytes_;
  bool keeps_result_;
  size_t chunks_ = 0;
  std::vector<Operand> operands_;
  Stream stream_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> outputs_;
};

// Reduces a request whose inputs all lie in the ranks' eager buffers. `sources` is working space.
void eager_allreduce(const Plan& plan, size_t request, std::vector<const std::byte*>& sources);

}  // namespace shoal
