#include "queue/executor.h"

#include <algorithm>
#include <string>

#include "queue/descriptions.h"
#include "queue/matching.h"
#include "queue/ordering.h"
#include "segment/node_lock.h"
#include "transfers/allreduce.h"
#include "transfers/exchange.h"
#include "transfers/share.h"

namespace shoal {

std::optional<Executor::Obstacle> Executor::advance() {
  // Read first: whatever a rank did before it aborted must be seen by the attempt below.
  const bool aborted = segment_.aborted();
  std::optional<Obstacle> obstacle = Obstacle{.kind = Obstacle::Kind::kNothingToRun, .count = 0};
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
  if (obstacle.kind == Obstacle::Kind::kNothingToRun) {
    return segment_.header().runnable.load() > obstacle.count;
  }
  return std::ranges::all_of(segment_.rank_table(), [&](const RankState& state) {
    return state.sync_points.load() >= obstacle.count;
  });
}

std::optional<Executor::Obstacle> Executor::start_plan() {
  const Header& header = segment_.header();
  const Obstacle idle{.kind = Obstacle::Kind::kNothingToRun, .count = position_};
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
  for (Request* request : running_) {
    request->note_start();
    request->fused = record.plan_length;
  }
  route_ = record.route;
  begin({.segment = segment_,
         .me = static_cast<size_t>(local_rank_),
         .position = position_,
         .requests = running_});
  return std::nullopt;
}

void Executor::begin(const Plan& plan) {
  const bool reduces = running_.front()->signature.kind == Kind::kAllreduce;
  if (reduces && (route_ == Route::kStreamed || route_ == Route::kContribute)) {
    transfer_ = std::make_unique<StreamedAllreduce>(plan, chunks_);
    return;
  }
  switch (route_) {
    case Route::kStreamed:
      transfer_ = std::make_unique<StreamedShare>(plan, chunks_);
      return;
    case Route::kEager:
      run_eager(plan);
      break;
    case Route::kContribute:
      contribute_shares(plan);
      break;
    case Route::kDeliver:
      deliver(plan);
      break;
    case Route::kLent: {
      Request& request = *running_.front();
      const Openers openers = plan.window(0).openers;
      finish_plan(Request::Status::kDone);
      loans_.lend(request, openers);  // Last, since another thread may then finish it at once.
      return;
    }
    case Route::kDelegated:
      outbox_.push(running_, true);
      break;
    case Route::kMismatch:
    case Route::kRefuse:
      for (size_t request = 0; request < running_.size(); ++request) {
        running_[request]->failure =
            route_ == Route::kRefuse
                ? refusal(plan, request)
                : describe_mismatch(segment_, segment_.parts(segment_.record(position_ + request)));
      }
      outbox_.push(running_, false);
      finish_plan(Request::Status::kMismatch);
      return;
  }
  finish_plan(Request::Status::kDone);
}

std::optional<Executor::Obstacle> Executor::continue_transfer() {
  Obstacle sync_point{.kind = Obstacle::Kind::kSyncPoint, .count = sync_points_};
  if (!cleared(sync_point)) {
    return sync_point;
  }
  transfer_->run_step(step_++);
  if (step_ < transfer_->steps()) {
    sync_point.count = ++sync_points_;
    self().sync_points.store(sync_points_);
    if (cleared(sync_point)) {
      segment_.header().activity.ring();
    }
    return std::nullopt;
  }
  // No sync point follows the last step. It reads only the last chunk's buffers, and the next plan
  // starts with the following ones.
  chunks_ += transfer_->chunks();
  transfer_.reset();
  step_ = 0;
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
  const size_t length = running_.size();
  std::ranges::for_each(running_, &Request::note_progress);
  if (is_urgent(route_)) {
    urgent_done_ += length;
  }
  if (segment_.geometry().spans_nodes()) {
    size_t finished = 0;
    for (size_t request = 0; request < length; ++request) {
      if (segment_.record(position_ + request).window.finishes) {
        running_[finished++] = running_[request];
      }
    }
    running_.resize(finished);
    self().cursor.store(position_ += length);
    segment_.header().cursor_moved.ring();
  } else {
    self().cursor.store(position_ += length, std::memory_order_release);
  }
  requests_.finish(running_, status, position_);
}

}  // namespace shoal
