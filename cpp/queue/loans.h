#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "queue/request_table.h"
#include "request/deal.h"
#include "request/request.h"
#include "segment/segment.h"

namespace shoal {

// Lends ordered requests to this process's engine, which uses their memory in place.
// An abort does not finish a lent request: only `give_back` and `recall` do.
class Loans {
 public:
  Loans(const Segment& segment, int local_rank, RequestTable& requests)
      : segment_(segment), local_rank_(local_rank), requests_(requests) {}

  // What the engine needs of a lent request, which may be recalled while it still holds this.
  struct Loan {
    Signature signature;
    std::span<const std::byte> input;
    std::span<std::byte> output;
    Openers openers = 0;
  };
  // A copy of the start of a request that is being ordered. It lasts until that is given back.
  using Opening = std::span<std::byte>;
  using Work = std::variant<Loan, Deal, Opening>;

  // Once the engine has connected.
  void allow_openings();
  // Before the request is submitted. If that then fails, the engine opens no other.
  void try_to_open(Request& request);
  void lend(Request& request, Openers openers);

  // The oldest that has not been taken, if there is one. `close` ends the wait for it.
  std::optional<Work> take(bool waits);

  // The oldest is a deal that the engine will do, and that brings so much from the ranks. Returns
  // the place for its result. Throws PeerLost after a recall.
  std::span<std::byte> accept_deal(size_t bytes, std::vector<size_t> rows_by_source);

  // Reduces one part of a lent request, from every rank's input. Throws PeerLost after a recall.
  void combine(const Signature& signature, std::span<const std::byte* const> sources,
               std::byte* output, size_t bytes);

  // Finishes the oldest.
  void give_back();
  // After this no more are lent. Returns whether any are out.
  bool close();
  // Fails those. The generation must have aborted, and the engine must have let go.
  void recall();
  void wait_until_none();

 private:
  void note_change();
  [[nodiscard]] RankState& self() const { return segment_.rank(local_rank_); }

  const Segment& segment_;
  const int local_rank_;
  RequestTable& requests_;

  // Held while lent memory is written.
  std::mutex writing_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Request*> lent_;
  std::deque<Work> untaken_;
  std::vector<std::byte> opening_;
  bool may_open_ = false;
  bool is_closed_ = false;
  bool is_recalled_ = false;
};

}  // namespace shoal
