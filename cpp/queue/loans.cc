#include "queue/loans.h"

#include "base/errors.h"
#include "kernels/kernels.h"
#include "transfers/scaling.h"

namespace shoal {

void Loans::lend(std::span<Request* const> requests) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_) {
    return;  // The abort fails them with the rest.
  }
  for (Request* request : requests) {
    requests_.lend(*request);
    lent_.push_back(request);
  }
  note_change();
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
  if (taken_ > 0) {
    ++self().loans_finished;  // First, since the rank may exit as soon as it has the result.
    lent_.front()->note_progress();
    requests_.finish({&lent_.front(), 1}, Request::Status::kDone, self().cursor.load());
    lent_.pop_front();
    --taken_;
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
  taken_ = 0;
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
