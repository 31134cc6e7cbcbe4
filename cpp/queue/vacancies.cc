#include "queue/vacancies.h"

#include <algorithm>
#include <string>

#include "queue/matching.h"
#include "segment/node_lock.h"

namespace shoal {
namespace {

// The daemon has a row of submissions after the ranks', with one for each match.
Submission& daemons_submission(const Segment& segment, const Match& match) {
  return segment.submission(segment.ranks(), segment.index_of(match));
}

}  // namespace

std::vector<Vacancy> find_vacancies(const Segment& segment, int local_rank, uint64_t joins) {
  std::vector<Vacancy> vacancies;
  const NodeLock lock(segment, local_rank, Clock::now() + std::chrono::milliseconds(10));
  if (!lock.held() || segment.aborted()) {
    return vacancies;
  }
  MatchTable(segment, lock).for_each_unmatched([&](Match& match) {
    const auto parts = segment.parts(match);
    const auto maker = std::ranges::find_if(parts, [](Part part) { return part.slot != kNone; });
    const Submission& submission = maker == parts.end()
                                       ? daemons_submission(segment, match)
                                       : segment.submission(maker - parts.begin(), maker->slot);
    if (parts[local_rank].slot == kNone && submission.joins < joins) {
      vacancies.push_back({.submission = submission, .key = match.key});
    }
  });
  return vacancies;
}

void open_vacancy(const Segment& segment, const Vacancy& vacancy) {
  const NodeLock lock(segment, NodeLock::kDaemon);
  if (const Match* match = lock.held() ? MatchTable(segment, lock).open(vacancy.key) : nullptr) {
    daemons_submission(segment, *match) = vacancy.submission;
  }
}

void stand_in(Request& request, const Vacancy& vacancy) {
  const Submission& theirs = vacancy.submission;
  request.is_stand_in = true;
  request.key = vacancy.key;
  request.number = theirs.number;
  request.signature = theirs.signature;
  if (theirs.named) {
    request.name = std::string(theirs.name.view());
  }
  if (theirs.signature.kind == Kind::kAllreduce) {
    request.bytes = theirs.tensor_bytes;
  } else if (theirs.signature.kind != Kind::kBarrier) {
    request.signature.kind = Kind::kJoin;
  }
}

}  // namespace shoal
