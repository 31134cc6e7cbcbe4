#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "queue/executor.h"
#include "queue/express.h"
#include "queue/join.h"
#include "queue/loans.h"
#include "queue/matching.h"
#include "queue/outbox.h"
#include "queue/request_table.h"
#include "request/request.h"
#include "segment/segment.h"

namespace shoal {

// One rank's end of the fusion queue, for one generation. Any thread may call any method.
//
// The log is run by whoever holds the executor token: a thread inside `wait`, or else the progress
// thread. The progress thread wakes only for urgent plans, since no peer waits for an eager one.
class Queue {
 public:
  // In a job that spans nodes, `doorbell` is an eventfd that wakes the daemon. It stays the
  // caller's, who keeps it open until `leave`.
  Queue(std::shared_ptr<const Segment> segment, int local_rank, int doorbell = -1);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  Queue(Queue&&) = delete;
  Queue& operator=(Queue&&) = delete;

  // Throws std::invalid_argument, QueueFull or PeerLost, and then nothing was submitted.
  void submit(Request& request) { enqueue(request, false); }

  // Whether the request has finished, successfully or not. Never waits for a peer.
  bool poll(const Request& request);

  // Runs the log until the request has finished. Returns false once `deadline` has passed or a
  // signal has arrived; the request then stays in flight.
  bool wait(const Request& request, Clock::time_point deadline);

  // `submit` and then `wait`, without waking the progress thread in between.
  bool submit_and_wait(Request& request, Clock::time_point deadline);

  // Tries the express lane, which waits for microseconds at most. True if the request has finished,
  // and otherwise it has not been submitted.
  bool try_express(Request& request);
  [[nodiscard]] bool may_go_express(const Request& request) const {
    return express_.takes(request);
  }

  // Takes back a request that not every rank has submitted yet. False if it is too late.
  bool withdraw(Request& request);

  // These three serve `join`. Missing contributions are those from before the call that gave
  // `joins`.
  uint64_t count_join() { return requests_.count_join(); }
  [[nodiscard]] std::vector<MissingContribution> missing_contributions(uint64_t joins) const {
    return find_missing_contributions(segment_, local_rank_, joins);
  }
  bool is_idle() {
    run_eager_plans();
    return requests_.in_flight() == 0;
  }

  // Aborts the generation and finishes every request that is not lent. Calling it again is
  // harmless.
  void leave();

  [[nodiscard]] Outbox& outbox() { return outbox_; }
  [[nodiscard]] Loans& loans() { return loans_; }
  [[nodiscard]] const Segment& segment() const { return segment_; }

 private:
  class Caller;

  void enqueue(Request& request, bool caller_waits);
  Part admit(Request& request);
  void count_match(MatchTable& table, Route route, bool caller_waits);
  void announce_match(Route route);
  void run_eager_plans();
  bool drive(const Request& request, Clock::time_point deadline);
  std::optional<Executor::Obstacle> advance();
  void make_progress();
  [[nodiscard]] RankState& self() const { return segment_.rank(local_rank_); }

  const std::shared_ptr<const Segment> mapping_;
  const Segment& segment_;
  const int local_rank_;
  const WaitPolicy wait_policy_;
  const int doorbell_;
  RequestTable requests_;
  Outbox outbox_;
  Loans loans_;
  Express express_;

  std::mutex token_;
  Executor executor_;

  std::once_flag left_;
  std::thread progress_thread_;
};

}  // namespace shoal
