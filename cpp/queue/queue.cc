#include "queue/queue.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "base/errors.h"
#include "base/threads.h"
#include "queue/matching.h"
#include "queue/ordering.h"
#include "segment/node_lock.h"

namespace shoal {

// Marks the span in which a calling thread runs the log, and hands what remains to the progress
// thread at its end.
class Queue::Caller {
 public:
  explicit Caller(Queue& queue) : queue_(queue) { ++queue_.self().callers; }
  ~Caller() {
    if (--queue_.self().callers == 0 && queue_.executor_.is_needed()) {
      queue_.self().progress_bell.ring();
    }
  }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  Caller(Caller&&) = delete;
  Caller& operator=(Caller&&) = delete;

 private:
  Queue& queue_;
};

Queue::Queue(std::shared_ptr<const Segment> segment, int local_rank, int doorbell)
    : mapping_(std::move(segment)),
      segment_(*mapping_),
      local_rank_(local_rank),
      wait_policy_(segment_.geometry().crowded ? WaitPolicy::kYield : WaitPolicy::kSpin),
      doorbell_(doorbell),
      requests_(segment_, local_rank),
      loans_(segment_, local_rank, requests_),
      express_(segment_, local_rank),
      executor_(segment_, local_rank, requests_, outbox_, loans_) {
  if (local_rank < 0 || local_rank >= segment_.ranks()) {
    throw std::invalid_argument("the node has no local rank " + std::to_string(local_rank));
  }
  segment_.warm_up();
  progress_thread_ = std::thread([this] { make_progress(); });
}

Queue::~Queue() { leave(); }

bool Queue::poll(const Request& request) {
  if (!request.finished()) {
    run_eager_plans();
  }
  return request.finished();
}

bool Queue::wait(const Request& request, Clock::time_point deadline) {
  if (request.finished()) {
    return true;
  }
  const Caller caller(*this);
  return drive(request, deadline);
}

bool Queue::submit_and_wait(Request& request, Clock::time_point deadline) {
  const Caller caller(*this);
  enqueue(request, true);
  return drive(request, deadline);
}

bool Queue::try_express(Request& request) {
  if (!express_.takes(request)) {
    return false;
  }
  validate(request.signature, segment_.geometry().job_ranks);
  return requests_.bypass(request, [&] { return express_.run(request); });
}

bool Queue::withdraw(Request& request) {
  {
    const NodeLock lock(segment_, local_rank_, Clock::now() + std::chrono::milliseconds(100));
    if (!lock.held() || request.finished() ||
        !MatchTable(segment_, lock).withdraw(request.key, local_rank_)) {
      return false;
    }
  }
  requests_.forget(request);
  return true;
}

void Queue::leave() {
  std::call_once(left_, [this] {
    segment_.abort(AbortCause::kRankLeft, self().global_rank);
    progress_thread_.join();
    while (!advance()) {
    }
    outbox_.close();
  });
}

void Queue::enqueue(Request& request, bool caller_waits) {
  validate(request.signature, segment_.geometry().job_ranks);
  if (request.is_lendable && request.signature.kind == Kind::kAllreduce) {
    loans_.try_to_open(request);
  }
  const Part part = admit(request);
  std::optional<Route> matched;
  try {
    const NodeLock lock(segment_, local_rank_);
    if (segment_.aborted()) {
      throw PeerLost(request.describe() + " cannot start: " + segment_.abort_reason());
    }
    MatchTable table(segment_, lock);
    if (const Match* match = table.arrive(request.key, local_rank_, part)) {
      matched = match->summary.route;
      count_match(table, *matched, caller_waits);
    }
  } catch (...) {
    requests_.forget(request);
    throw;
  }
  if (matched) {
    announce_match(*matched);
  }
}

// Eager requests finish only when someone asks, so a name or a slot may be held by one that is
// complete in all but that.
Part Queue::admit(Request& request) {
  try {
    return requests_.admit(request);
  } catch (const std::exception&) {
    run_eager_plans();
    return requests_.admit(request);
  }
}

void Queue::count_match(MatchTable& table, Route route, bool caller_waits) {
  if (segment_.geometry().spans_nodes()) {
    return;
  }
  // This thread is about to be a free executor. Ordering now saves taking the lock again.
  if (caller_waits) {
    order_next_plan(segment_, table);
  }
  if (is_urgent(route)) {
    ++segment_.header().urgent;
  }
  ++segment_.header().runnable;
}

void Queue::announce_match(Route route) {
  if (!segment_.geometry().spans_nodes()) {
    segment_.wake_executors(is_urgent(route));
  } else if (segment_.header().gateway_listens.exchange(false)) {
    eventfd_write(doorbell_, 1);
  }
}

void Queue::run_eager_plans() {
  while ((!executor_.is_needed() || segment_.aborted()) && !advance()) {
  }
}

bool Queue::drive(const Request& request, Clock::time_point deadline) {
  while (!request.finished()) {
    // If so, an obstacle means that only lent requests are left.
    const bool had_aborted = segment_.aborted();
    const auto obstacle = advance();
    if (request.finished()) {
      break;
    }
    const auto can_go_on = [&] {
      return request.finished() ||
             (!had_aborted && (executor_.cleared(*obstacle) || segment_.aborted()));
    };
    if (obstacle && !segment_.header().activity.wait(can_go_on, wait_policy_, deadline)) {
      return request.finished();
    }
    if (Clock::now() >= deadline) {
      return request.finished();
    }
  }
  return true;
}

std::optional<Executor::Obstacle> Queue::advance() {
  const std::scoped_lock token(token_);
  return executor_.advance();
}

void Queue::make_progress() {
  become_background_thread("shoal-progress");
  const auto has_work = [this] { return self().callers.load() == 0 && executor_.is_needed(); };
  self().life.raise();
  segment_.header().ended.ring();
  while (true) {
    self().progress_bell.wait([&] { return has_work() || segment_.aborted(); }, WaitPolicy::kNone,
                              kNever);
    if (segment_.aborted()) {
      break;  // No peer can be helped now. Callers finish or fail the rest.
    }
    if (const auto obstacle = advance()) {
      segment_.header().activity.wait(
          [&] { return executor_.cleared(*obstacle) || !has_work() || segment_.aborted(); },
          wait_policy_, kNever);
    }
  }
  self().life.lower();
}

}  // namespace shoal
