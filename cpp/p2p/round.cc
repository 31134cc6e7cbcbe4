#include "p2p/round.h"

#include <functional>
#include <utility>

namespace shoal {

std::optional<Deal> as_deal(const Round& round, const Signature& signature, int own_rank,
                            int job_ranks, size_t least_bytes) {
  if (!is_dealt(signature.kind) || std::ssize(round.messages) != job_ranks ||
      std::ssize(round.inputs) != job_ranks) {
    return std::nullopt;
  }
  Deal deal{.signature = signature, .parts = {}, .rows = {}, .output = {}};
  if (round.output != nullptr) {
    deal.output.emplace(round.output, round.output_bytes);
  }
  size_t bytes = 0;
  for (int rank = 0; rank < job_ranks; ++rank) {
    const Outgoing& part = round.messages[rank];
    const bool is_overwritten = round.output != nullptr &&
                                std::less()(part.data, round.output + round.output_bytes) &&
                                std::less()(round.output, part.data + part.bytes);
    const bool is_reduced_in_place =
        rank == own_rank && round.mode == Round::Mode::kReduce && part.data == round.output;
    if (part.recipients.size() != 1 || part.recipients.front().rank != rank ||
        round.inputs[rank].rank != rank || (is_overwritten && !is_reduced_in_place)) {
      return std::nullopt;
    }
    deal.parts.emplace_back(part.data, part.bytes);
    deal.rows.push_back(part.rows);
    bytes += part.bytes;
  }
  return bytes >= least_bytes ? std::optional(std::move(deal)) : std::nullopt;
}

}  // namespace shoal
