#include "queue/ordering.h"

#include <algorithm>

namespace shoal {
namespace {

bool fusable(const Summary& a, const Summary& b) {
  return a.route == b.route && a.kind == b.kind && a.dtype == b.dtype && a.op == b.op;
}

}  // namespace

void order_next_plan(const Segment& segment, MatchTable& table) {
  using Verdict = MatchTable::Verdict;
  Header& header = segment.header();
  const uint64_t start = header.log_length.load();
  uint32_t length = 0;
  Summary plan;
  table.offer_matched([&](Match& match) {
    if (length == 0) {
      plan = match.summary;
    } else if (!fusable(plan, match.summary)) {
      return Verdict::kSkip;
    } else if (plan.bytes + match.summary.bytes > segment.geometry().fusion_bytes) {
      return Verdict::kStop;
    } else {
      plan.bytes += match.summary.bytes;
    }
    LogRecord& record = segment.record(start + length++);
    record.route = plan.route;
    std::ranges::copy(segment.parts(match), segment.parts(record).begin());
    return Verdict::kTake;
  });
  if (length > 0) {
    segment.record(start).plan_length = length;
    header.log_length.store(start + length, std::memory_order_release);
  }
}

}  // namespace shoal
