#include "p2p/messenger.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/errors.h"
#include "base/threads.h"
#include "p2p/edges.h"
#include "request/deal.h"

namespace shoal {
namespace {

// Short operations finish when their rank asks, which spares each a thread's wake-up. In case a
// sender is held back by them, the progress thread also looks this often.
constexpr std::chrono::milliseconds kPollInterval{10};

// Requests of different kinds may have one name at the same time.
Digest full_name(const Request& request) {
  return Digest(request.key).add(static_cast<uint64_t>(request.signature.kind));
}

}  // namespace

// Marks the span in which the progress thread stands aside for a calling one.
class Messenger::Caller {
 public:
  explicit Caller(Messenger& messenger) : messenger_(messenger) { ++messenger_.callers_; }
  ~Caller() {
    if (--messenger_.callers_ == 0 && messenger_.in_flight_.load() > 0 &&
        (messenger_.long_in_flight_.load() > 0 || messenger_.is_idle_.load())) {
      messenger_.progress_bell_.ring();
    }
  }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  Caller(Caller&&) = delete;
  Caller& operator=(Caller&&) = delete;

 private:
  Messenger& messenger_;
};

Messenger::Messenger(Queue& queue, int local_rank, int doorbell)
    : queue_(queue),
      segment_(queue.segment()),
      local_rank_(local_rank),
      rank_(segment_.rank(local_rank).global_rank),
      wait_policy_(segment_.geometry().crowded ? WaitPolicy::kYield : WaitPolicy::kSpin),
      endpoint_(segment_, local_rank, doorbell),
      matcher_(endpoint_),
      progress_thread_([this] { make_progress(); }) {}

Messenger::~Messenger() { leave(); }

std::vector<int> Messenger::senders(std::string_view channel) {
  const std::scoped_lock lock(mutex_);
  if (segment_.is_broken() || !lost_because_.empty()) {
    throw PeerLost("nothing can be received: " + segment_.abort_reason());
  }
  take_in_chunks();
  std::vector<int> ranks;
  for (int rank = 0; rank < segment_.geometry().job_ranks; ++rank) {
    if (matcher_.holds(Digest{}.add(channel), rank)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

void Messenger::submit(Request& request, Spec spec) {
  const Caller caller(*this);
  enqueue(request, std::move(spec));
}

bool Messenger::poll(const Request& request) {
  const Caller caller(*this);
  while (!request.finished() && advance() && long_in_flight_.load() == 0) {
  }
  return request.finished();
}

bool Messenger::wait(const Request& request, Clock::time_point deadline) {
  const Caller caller(*this);
  return drive(request, deadline);
}

bool Messenger::submit_and_wait(Request& request, Spec spec, Clock::time_point deadline) {
  const Caller caller(*this);
  enqueue(request, std::move(spec));
  return drive(request, deadline);
}

void Messenger::leave() {
  std::call_once(left_, [this] {
    is_leaving_.store(true);
    progress_bell_.ring();
    endpoint_.mailbox().ring();
    progress_thread_.join();
    const std::scoped_lock lock(mutex_);
    give_up("this rank has shut down");
  });
}

void Messenger::enqueue(Request& request, Spec spec) {
  validate(request.signature, segment_.geometry().job_ranks);
  const std::scoped_lock lock(mutex_);
  if (lost_because_.empty() && segment_.is_broken()) {
    lost_because_ = segment_.abort_reason();
  }
  if (!lost_because_.empty()) {
    throw PeerLost(request.describe() + " cannot start: " + lost_because_);
  }
  if (entries_.size() >= segment_.geometry().max_in_flight) {
    throw QueueFull::of_rank(entries_.size());
  }
  // Unnamed requests leave the kind out, so that ranks whose calls differ get an error. So do
  // checked ones, which the queue has paired. They may open in any order, so each needs its own
  // key.
  request.key = Digest{}.add(spec.channel);
  if (request.name) {
    request.key.add(*request.name);
    if (spec.edges == nullptr) {
      request.key.add(static_cast<uint64_t>(request.signature.kind));
    }
    if (names_.contains(full_name(request))) {
      throw name_in_flight(request);
    }
  }
  const uint64_t serial = serials_;
  const Entry& entry =
      entries_.try_emplace(serial, request, spec, segment_.geometry(), rank_, serial).first->second;
  if (request.name) {
    names_.insert(full_name(request));
  } else if (spec.edges != nullptr) {
    request.key.add(spec.edges->number);
  }
  serials_ += entry.operation.message_count() + 1;
  ++in_flight_;
  unchecked_ += spec.edges == nullptr ? 0 : 1;
  long_in_flight_ += entry.is_long ? 1 : 0;
  unopened_.push_back(serial);
  open_operations();
}

bool Messenger::drive(const Request& request, Clock::time_point deadline) {
  const Mailbox& mailbox = endpoint_.mailbox();
  while (!request.finished()) {
    const uint64_t seen = mailbox.events.load();
    if (!advance() && !request.finished()) {
      // The queue rings no mailbox's bell when edges have been gathered.
      const auto until =
          unchecked_.load() > 0 ? std::min(deadline, Clock::now() + kPollInterval) : deadline;
      if (!endpoint_.mailbox().bell.wait([&] { return mailbox.events.load() != seen; },
                                         wait_policy_, until) &&
          until == deadline) {
        break;
      }
    } else if (Clock::now() >= deadline) {
      return request.finished();
    }
  }
  if (!request.finished()) {
    publish_wait();
  }
  return request.finished();
}

// Takes one step of the oldest operation that can move. Returns false if none can.
bool Messenger::advance() {
  const std::scoped_lock lock(mutex_);
  if (!lost_because_.empty()) {
    return false;
  }
  // Read first, and in this order: what a rank sent before it was lost, and why, must be seen.
  const std::vector<bool> has_left = segment_.departures();
  const bool is_broken = segment_.is_broken();
  take_in_chunks();
  const size_t unfinished = entries_.size();
  open_operations();
  while (Entry* entry = next_entry()) {
    entry->operation.request().note_start();
    const P2pOperation::Step step = entry->operation.step(endpoint_);
    entry->operation.request().note_progress();
    if (step == P2pOperation::Step::kMoved) {
      return true;
    }
    ready_.pop_front();
    entry->is_ready = false;
    if (step == P2pOperation::Step::kFinished) {
      finish(*entry, entry->operation.outcome());
      return true;
    }
    if (step == P2pOperation::Step::kHeldBack && !std::exchange(entry->is_held_back, true)) {
      held_back_.push_back(entry->first_serial);
      if (endpoint_.bytes_out() < segment_.geometry().p2p_bytes) {
        break;  // The heap itself is full.
      }
    }
  }
  if (is_broken || !has_left.empty()) {
    notice_losses(is_broken, has_left);
  }
  return entries_.size() < unfinished || !ready_.empty();
}

void Messenger::take_in_chunks() {
  for (const InboxEntry* inbox_entry : endpoint_.collect()) {
    if (const P2pOperation* reader = matcher_.match(*inbox_entry)) {
      make_ready(entries_.at(reader->first_serial()));
    }
  }
  endpoint_.reclaim([this](const Chunk& chunk) {
    const uint64_t serial = chunk.header.serial;
    auto after = entries_.upper_bound(serial);
    if (after != entries_.begin()) {
      Entry& entry = (--after)->second;
      if (serial < entry.first_serial + entry.operation.message_count()) {
        entry.operation.note_return(serial);
        make_ready(entry);
      }
    }
  });
}

void Messenger::open_operations() {
  for (auto next = unopened_.begin(); next != unopened_.end();) {
    Entry& entry = entries_.at(*next);
    if (entry.edges != nullptr && !queue_.poll(*entry.edges)) {
      ++next;
      continue;
    }
    if (const auto outcome = entry.edges == nullptr ? std::nullopt : check_edges(entry)) {
      finish(entry, *outcome);
    } else if (entry.operation.open(endpoint_, matcher_, entry.first_serial)) {
      entry.is_open = true;
      make_ready(entry);
    } else {
      return;  // Later ones must not overtake it.
    }
    next = unopened_.erase(next);
  }
}

// Nothing, if the operation is to run.
std::optional<Request::Status> Messenger::check_edges(Entry& entry) {
  Request& edges = *std::exchange(entry.edges, nullptr);
  --unchecked_;
  Request& request = entry.operation.request();
  if (edges.status.load() != Request::Status::kDone) {
    request.failure = request.describe() + " cannot start: " + edges.failure;
    return edges.status.load();
  }
  if (edges.deal != nullptr && edges.deal->is_done) {
    request.gathered = std::move(edges.gathered);
    request.gathered_rows = edges.gathered_rows;
    request.rows_by_source = std::move(edges.rows_by_source);
    request.started_at = edges.started_at;
    request.finished_at = edges.finished_at;
    return Request::Status::kDone;
  }
  const auto* gathered = reinterpret_cast<const Edge*>(edges.gathered.data());
  if (const auto unpaired = find_unpaired_edge({gathered, edges.gathered.size() / sizeof(Edge)})) {
    request.failure = "ranks disagree about " + request.describe() + ": " + *unpaired;
    return Request::Status::kMismatch;
  }
  return std::nullopt;
}

Messenger::Entry* Messenger::next_entry() {
  while (ready_.empty() && !held_back_.empty() &&
         endpoint_.bytes_out() < segment_.geometry().p2p_bytes) {
    Entry& entry = entries_.at(held_back_.front());
    entry.is_held_back = false;
    make_ready(entry);
    held_back_.pop_front();
  }
  return ready_.empty() ? nullptr : &entries_.at(ready_.front());
}

void Messenger::make_ready(Entry& entry) {
  if (entry.is_open && !std::exchange(entry.is_ready, true)) {
    ready_.push_back(entry.first_serial);
  }
}

void Messenger::finish(Entry& entry, Request::Status status) {
  Request& request = entry.operation.request();
  if (request.name) {
    names_.erase(full_name(request));
  }
  if (std::exchange(entry.is_held_back, false)) {
    std::erase(held_back_, entry.first_serial);
  }
  --in_flight_;
  long_in_flight_ -= entry.is_long ? 1 : 0;
  entries_.erase(entries_.find(entry.first_serial));
  if (std::exchange(is_wait_published_, false)) {
    segment_.wait_notice(local_rank_, WaitNotice::kP2p).clear();
  }
  request.status.store(status);
  endpoint_.mailbox().ring();  // Another thread may be waiting for it.
}

void Messenger::notice_losses(bool is_broken, const std::vector<bool>& has_left) {
  if (is_broken && ready_.empty()) {
    give_up(segment_.abort_reason());
  }
  if (is_broken || !ready_.empty()) {
    return;
  }
  for (auto& [serial, entry] : entries_) {
    const auto awaited =
        entry.operation.asks_daemon() ? std::vector<int>() : entry.operation.awaited();
    const auto gone = std::ranges::find_if(awaited, [&](int rank) { return has_left[rank]; });
    if (gone != awaited.end() && entry.operation.stop_waiting_for_returns()) {
      make_ready(entry);
    } else if (gone != awaited.end()) {
      give_up("rank " + std::to_string(*gone) + " has shut down or reached the end of its script");
      return;
    }
  }
}

void Messenger::give_up(const std::string& reason) {
  if (lost_because_.empty()) {
    lost_because_ = reason;
  }
  while (!entries_.empty()) {
    Entry& entry = entries_.begin()->second;
    Request& request = entry.operation.request();
    request.failure = request.describe() + " cannot finish: " + lost_because_;
    finish(entry, Request::Status::kAborted);
  }
}

// The daemon's stall watch reads this. The oldest operation is the likeliest cause of the others'
// wait.
void Messenger::publish_wait() {
  const std::scoped_lock lock(mutex_);
  for (auto& [serial, entry] : entries_) {
    if (const auto awaited = entry.operation.awaited(); !awaited.empty()) {
      segment_.wait_notice(local_rank_, WaitNotice::kP2p)
          .publish(serial, entry.operation.request().describe(), awaited);
      is_wait_published_ = true;
      return;
    }
  }
}

void Messenger::make_progress() {
  become_background_thread("shoal-p2p");
  const Mailbox& mailbox = endpoint_.mailbox();
  const auto is_urgent = [this] { return long_in_flight_.load() > 0 && callers_.load() == 0; };
  while (!is_leaving_.load()) {
    is_idle_.store(true);
    progress_bell_.wait([this] { return in_flight_.load() > 0 || is_leaving_.load(); },
                        WaitPolicy::kNone, kNever);
    is_idle_.store(false);
    progress_bell_.wait([&] { return is_urgent() || is_leaving_.load(); }, WaitPolicy::kNone,
                        Clock::now() + kPollInterval);
    uint64_t seen = mailbox.events.load();
    while (callers_.load() == 0 && !is_leaving_.load() && advance()) {
      seen = mailbox.events.load();
    }
    const auto has_news = [&] { return mailbox.events.load() != seen || !is_urgent(); };
    if (!is_urgent() ||
        !endpoint_.mailbox().bell.wait(has_news, wait_policy_, Clock::now() + kPollInterval)) {
      publish_wait();
    }
  }
}

}  // namespace shoal
