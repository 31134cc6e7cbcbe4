#include "queue/loans.h"

#include <algorithm>
#include <new>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "kernels/kernels.h"
#include "transfers/scaling.h"

namespace shoal {

void Loans::allow_openings() {
  const std::scoped_lock lock(mutex_);
  opening_.resize(kOpeningBytes);
  may_open_ = segment_.geometry().job_ranks <= kMostOpeningNodes;
}

void Loans::try_to_open(Request& request) {
  const std::scoped_lock lock(mutex_);
  if (may_open_ && lent_.empty() && !is_closed_) {
    const Opening start(opening_.data(), std::min(request.bytes, opening_.size()));
    std::copy_n(request.input, start.size(), start.begin());
    untaken_.emplace_back(start);
    request.is_opened = true;
    may_open_ = false;
    changed_.notify_all();
  }
}

void Loans::lend(Request& request, Openers openers) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_) {
    return;  // The abort fails it with the rest.
  }
  requests_.lend(request);
  lent_.push_back(&request);
  if (request.deal != nullptr) {
    request.gathered = Block(0);  // The roll call's own result.
    untaken_.emplace_back(*request.deal);
  } else {
    untaken_.emplace_back(Loan{request.signature,
                               {request.input, request.bytes},
                               {request.output, request.bytes},
                               openers});
  }
  note_change();
}

std::optional<Loans::Work> Loans::take(bool waits) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !waits || is_closed_ || !untaken_.empty(); });
  std::optional<Work> next;
  if (!is_closed_ && !untaken_.empty()) {
    next.emplace(std::move(untaken_.front()));
    untaken_.pop_front();
  }
  return next;
}

std::span<std::byte> Loans::accept_deal(size_t bytes, std::vector<size_t> rows_by_source) {
  const std::scoped_lock lock(mutex_);
  if (is_recalled_) {
    throw PeerLost(segment_.abort_reason());
  }
  Request& request = *lent_.front();
  request.deal->is_done = true;
  if (request.deal->output) {
    return *request.deal->output;
  }
  request.gathered = Block(bytes);
  if (request.gathered.data() == nullptr) {
    throw std::bad_alloc();
  }
  request.gathered_rows = std::reduce(rows_by_source.begin(), rows_by_source.end());
  request.rows_by_source = std::move(rows_by_source);
  return {request.gathered.data(), bytes};
}

void Loans::combine(const Signature& signature, std::span<const std::byte* const> sources,
                    std::byte* output, size_t bytes) {
  const std::scoped_lock lock(writing_);
  if (is_recalled_) {
    throw PeerLost(segment_.abort_reason());
  }
  Reduction reduction = whole_reduction(signature, segment_.geometry());
  reduction.sources = sources;
  reduction.outputs = {&output, 1};
  reduction.bytes = bytes;
  kernels().reduce(reduction);
  self().loan_steps += 2;
}

void Loans::give_back() {
  const std::scoped_lock lock(mutex_);
  if (!lent_.empty()) {
    may_open_ |= lent_.front()->is_opened;
    ++self().loans_finished;  // First, since the rank may exit as soon as it has the result.
    lent_.front()->note_progress();
    requests_.finish({&lent_.front(), 1}, Request::Status::kDone, self().cursor.load());
    lent_.pop_front();
    note_change();
  }
}

bool Loans::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
  return !lent_.empty();
}

void Loans::recall() {
  const std::scoped_lock lock(writing_, mutex_);
  for (Request* request : lent_) {
    requests_.abort(*request, segment_.abort_reason());
  }
  lent_.clear();
  is_recalled_ = true;
  note_change();
}

void Loans::wait_until_none() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return lent_.empty(); });
}

void Loans::note_change() {
  self().loan_steps += (self().loan_steps.load() % 2 == 0) == lent_.empty() ? 2 : 1;
  changed_.notify_all();
  segment_.header().activity.ring();
}

}  // namespace shoal
