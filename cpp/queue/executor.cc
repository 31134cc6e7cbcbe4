#include "queue/executor.h"

#include <algorithm>
#include <string>

#include "queue/matching.h"
#include "queue/ordering.h"
#include "segment/node_lock.h"
#include "transfers/allreduce.h"
#include "transfers/share.h"

namespace shoal {
namespace {

std::string describe_mismatch(const Plan& plan, size_t request) {
  const Submission& first = plan.submission(request, 0);
  size_t other = 1;
  while (plan.submission(request, other).summary.signature == first.summary.signature) {
    ++other;
  }
  const Request& ours = *plan.requests[request];
  const auto ranks = plan.segment.rank_table();
  return "ranks disagree about " + describe_request(ours.signature.kind, ours.name, ours.number) +
         ": " +
         describe_difference(first.signature, ranks[0].global_rank,
                             plan.submission(request, other).signature, ranks[other].global_rank);
}

}  // namespace

std::optional<Executor::Obstacle> Executor::advance() {
  // Read first: whatever a rank did before it aborted must be seen by the attempt below.
  const bool aborted = segment_.aborted();
  std::optional<Obstacle> obstacle = Obstacle{.kind = Obstacle::Kind::kNothingMatched, .count = 0};
  if (!given_up_) {
    obstacle = transfer_ ? continue_transfer() : start_plan();
  }
  if (obstacle && aborted) {
    given_up_ = true;
    transfer_.reset();
    requests_.abort_all(segment_.abort_reason());
  }
  return obstacle;
}

bool Executor::cleared(const Obstacle& obstacle) const {
  if (obstacle.kind == Obstacle::Kind::kNothingMatched) {
    return segment_.header().matched.load() > obstacle.count;
  }
  return std::ranges::all_of(segment_.rank_table(), [&](const RankState& state) {
    return state.meetings.load() >= obstacle.count;
  });
}

std::optional<Executor::Obstacle> Executor::start_plan() {
  const Header& header = segment_.header();
  const Obstacle idle{.kind = Obstacle::Kind::kNothingMatched, .count = position_};
  if (header.log_length.load() == position_) {
    if (!cleared(idle)) {
      return idle;
    }
    // The deadline keeps a peer that was stopped while holding the lock from pinning this thread.
    const NodeLock lock(segment_, local_rank_, Clock::now() + std::chrono::milliseconds(10));
    if (lock.held() && header.log_length.load() == position_) {
      MatchTable table(segment_, lock);
      order_next_plan(segment_, table);
    }
    if (header.log_length.load() == position_) {
      return idle;
    }
  }

  const LogRecord& record = segment_.record(position_);
  requests_.look_up(position_, record.plan_length, running_);
  const Plan plan{.segment = segment_,
                  .me = static_cast<size_t>(local_rank_),
                  .position = position_,
                  .requests = running_};
  if (record.route == Route::kMismatch) {
    for (size_t request = 0; request < running_.size(); ++request) {
      running_[request]->failure = describe_mismatch(plan, request);
    }
    finish_plan(Request::Status::kMismatch);
  } else if (record.route == Route::kEager) {
    run_eager(plan);
    finish_plan(Request::Status::kDone);
  } else if (running_.front()->signature.kind == Kind::kAllreduce) {
    transfer_ = std::make_unique<StreamedAllreduce>(plan, chunks_);
  } else {
    transfer_ = std::make_unique<StreamedShare>(plan, chunks_);
  }
  return std::nullopt;
}

std::optional<Executor::Obstacle> Executor::continue_transfer() {
  Obstacle meeting{.kind = Obstacle::Kind::kMeeting, .count = meetings_};
  if (!cleared(meeting)) {
    return meeting;
  }
  transfer_->run_step(step_++);
  if (step_ < transfer_->steps()) {
    meeting.count = ++meetings_;
    self().meetings.store(meetings_);
    if (cleared(meeting)) {
      segment_.header().activity.ring();
    }
    return std::nullopt;
  }
  // No meeting follows the last step. It reads only the last chunk's buffers, and the next plan
  // starts with the following ones.
  chunks_ += transfer_->chunks();
  transfer_.reset();
  step_ = 0;
  streamed_ += running_.size();
  finish_plan(Request::Status::kDone);
  return std::nullopt;
}

void Executor::run_eager(const Plan& plan) {
  const Kind kind = running_.front()->signature.kind;
  for (size_t request = 0; request < running_.size(); ++request) {
    if (kind == Kind::kAllreduce) {
      eager_allreduce(plan, request, sources_);
    } else if (kind != Kind::kBarrier) {
      eager_share(plan, request);
    }
  }
}

void Executor::finish_plan(Request::Status status) {
  position_ += running_.size();
  self().cursor.store(position_, std::memory_order_release);
  requests_.finish(running_, status, position_);
}

}  // namespace shoal
