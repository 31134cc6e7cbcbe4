#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "queue/loans.h"
#include "queue/outbox.h"
#include "queue/request_table.h"
#include "segment/segment.h"
#include "transfers/plan.h"

namespace shoal {

// Runs the node's log for one rank, a step at a time, and never waits.
class Executor {
 public:
  // What has to happen before the next step can be taken.
  struct Obstacle {
    enum class Kind : uint8_t { kNothingToRun, kSyncPoint };
    Kind kind;
    uint64_t count;
  };

  Executor(const Segment& segment, int local_rank, RequestTable& requests, Outbox& outbox,
           Loans& loans)
      : segment_(segment),
        local_rank_(local_rank),
        requests_(requests),
        outbox_(outbox),
        loans_(loans) {}

  // Takes one step, or says why not. The caller must hold the rank's executor token.
  //
  // After an abort it still takes every step that needs no waiting, and only then fails what is
  // left. So a rank may exit right after its last collective without failing that one on the
  // others.
  std::optional<Obstacle> advance();

  // These two need no token.
  [[nodiscard]] bool cleared(const Obstacle& obstacle) const;
  // Whether peers need this rank's executor in order to finish something.
  [[nodiscard]] bool is_needed() const {
    return segment_.header().urgent.load() > urgent_done_.load() && !given_up_.load();
  }

 private:
  std::optional<Obstacle> start_plan();
  std::optional<Obstacle> continue_transfer();
  void begin(const Plan& plan);
  void run_eager(const Plan& plan);
  void finish_plan(Request::Status status);
  [[nodiscard]] RankState& self() const { return segment_.rank(local_rank_); }

  const Segment& segment_;
  const int local_rank_;
  RequestTable& requests_;
  Outbox& outbox_;
  Loans& loans_;

  uint64_t position_ = 0;
  Route route_ = Route::kEager;
  std::vector<Request*> running_;
  std::unique_ptr<Transfer> transfer_;
  size_t step_ = 0;
  uint64_t sync_points_ = 0;
  uint64_t chunks_ = 0;
  std::vector<const std::byte*> sources_;

  std::atomic<uint64_t> urgent_done_{0};
  std::atomic<bool> given_up_{false};
};

}  // namespace shoal
