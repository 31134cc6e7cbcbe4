#include "gateway/gateway.h"

#include <algorithm>
#include <stdexcept>

#include "base/errors.h"
#include "queue/descriptions.h"
#include "queue/matching.h"
#include "segment/node_lock.h"
#include "transfers/scaling.h"

namespace shoal {
namespace {

bool fits(uint64_t offset, uint64_t bytes, uint64_t size) {
  return offset <= size && bytes <= size - offset;
}

}  // namespace

std::vector<Matched> Gateway::take_matched() const {
  std::vector<Matched> taken;
  segment_->header().gateway_listens.store(true);
  {
    const NodeLock lock(*segment_, NodeLock::kDaemon);
    if (segment_->aborted()) {
      return taken;
    }
    MatchTable(*segment_, lock).offer_matched([&](Match& match) {
      Matched& matched = taken.emplace_back();
      const auto parts = segment_->parts(match);
      matched.parts.assign(parts.begin(), parts.end());
      matched.key = match.key;
      matched.summary = match.summary;
      return MatchTable::Verdict::kTake;
    });
  }
  for (Matched& matched : taken) {
    describe(matched);
  }
  return taken;
}

void Gateway::describe(Matched& matched) const {
  const Submission& first = segment_->submission(0, matched.parts[0].slot);
  matched.submission = first;
  if (matched.summary.route == Route::kMismatch) {
    matched.payload = describe_mismatch(*segment_, matched.parts);
    return;
  }
  const bool is_eager = matched.summary.route == Route::kEager;
  const bool reduces = matched.summary.kind == Kind::kAllreduce;
  std::vector<const std::byte*> is_buffered;
  for (size_t rank = 0; rank < matched.parts.size(); ++rank) {
    const Submission& submission = segment_->submission(rank, matched.parts[rank].slot);
    matched.bytes += reduces && rank > 0 ? 0 : submission.summary.bytes;
    matched.rows += submission.rows;
    is_buffered.push_back(segment_->eager_buffer(rank) + matched.parts[rank].eager_offset);
    if (is_eager && !reduces) {
      matched.payload.append(reinterpret_cast<const char*>(is_buffered.back()),
                             submission.summary.bytes);
    }
  }
  if (is_eager && reduces) {
    matched.payload.resize(matched.bytes);
    auto* output = reinterpret_cast<std::byte*>(matched.payload.data());
    Reduction reduction = node_reduction(first.signature, segment_->geometry());
    reduction.sources = is_buffered;
    reduction.outputs = {&output, 1};
    reduction.bytes = matched.bytes;
    kernels().reduce(reduction);
  }
}

uint64_t Gateway::append(Route route, std::span<const Instruction> instructions) const {
  for (const Instruction& instruction : instructions) {
    check(route, instruction);
  }
  const size_t capacity = segment_->geometry().max_in_flight;
  uint64_t end = segment_->header().log_length.load();
  while (!instructions.empty()) {
    const auto plan = instructions.first(std::min(instructions.size(), capacity));
    if (const auto appended = try_append(route, plan)) {
      end = *appended;
      instructions = instructions.subspan(plan.size());
      segment_->wake_executors(true);
    } else {
      wait_until_run(segment_->header().log_length.load());
    }
  }
  return end;
}

// Windows follow from what other nodes send, and must not lead outside anyone's memory.
void Gateway::check(Route route, const Instruction& instruction) const {
  const auto& [matched, window] = instruction;
  size_t size = matched->summary.kind == Kind::kAllgather ? window.total_bytes
                                                          : matched->submission.tensor_bytes;
  if (route != Route::kDeliver) {
    size = route == Route::kContribute ? matched->bytes : window.bytes;
  }
  if (!fits(window.in_exchange, window.bytes, segment_->geometry().exchange_bytes) ||
      !fits(window.offset, window.bytes, size)) {
    throw std::invalid_argument("a window of " + shoal::describe(matched->submission) +
                                " is out of bounds");
  }
}

std::optional<uint64_t> Gateway::try_append(Route route, std::span<const Instruction> plan) const {
  Header& header = segment_->header();
  const NodeLock lock(*segment_, NodeLock::kDaemon);
  if (segment_->aborted()) {
    throw PeerLost(segment_->abort_reason());
  }
  const uint64_t start = header.log_length.load();
  const uint64_t end = start + plan.size();
  if (end - segment_->slowest_cursor() > segment_->geometry().max_in_flight) {
    return std::nullopt;
  }
  for (size_t i = 0; i < plan.size(); ++i) {
    LogRecord& record = segment_->record(start + i);
    record = {.plan_length = static_cast<uint32_t>(plan.size()),
              .route = route,
              .window = plan[i].second};
    std::ranges::copy(plan[i].first->parts, segment_->parts(record).begin());
  }
  header.log_length.store(end);
  header.urgent.store(end);
  header.runnable.store(end);
  return end;
}

void Gateway::wait_until_run(uint64_t position) const {
  const auto has_run = [&] { return segment_->slowest_cursor() >= position; };
  while (!has_run()) {
    if (segment_->aborted()) {
      throw PeerLost(segment_->abort_reason());
    }
    segment_->header().cursor_moved.wait([&] { return has_run() || segment_->aborted(); },
                                         WaitPolicy::kNone, kNever);
  }
}

}  // namespace shoal
