#include "post/messenger.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/errors.h"
#include "base/threads.h"
#include "post/edges.h"

namespace shoal {
namespace {

// Short errands finish when their rank asks, which spares each a thread's wake-up. In case a sender
// is held back by them, the progress thread also looks this often.
constexpr std::chrono::milliseconds kRoundTime{10};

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
      patience_(segment_.geometry().crowded ? Patience::kYield : Patience::kSpin),
      counter_(segment_, local_rank, doorbell),
      sorter_(counter_),
      progress_thread_([this] { make_progress(); }) {}

Messenger::~Messenger() { leave(); }

std::vector<int> Messenger::senders(std::string_view channel) {
  const std::scoped_lock lock(mutex_);
  if (segment_.is_broken() || !lost_because_.empty()) {
    throw PeerLost("nothing can be received: " + segment_.abort_reason());
  }
  take_in_parcels();
  std::vector<int> ranks;
  for (int rank = 0; rank < segment_.geometry().job_ranks; ++rank) {
    if (sorter_.holds(Digest{}.add(channel), rank)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

void Messenger::submit(Request& request, Order order) {
  const Caller caller(*this);
  enqueue(request, std::move(order));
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

bool Messenger::submit_and_wait(Request& request, Order order, Clock::time_point deadline) {
  const Caller caller(*this);
  enqueue(request, std::move(order));
  return drive(request, deadline);
}

void Messenger::leave() {
  std::call_once(left_, [this] {
    is_leaving_.store(true);
    progress_bell_.ring();
    counter_.desk().ring();
    progress_thread_.join();
    const std::scoped_lock lock(mutex_);
    give_up("this rank has shut down");
  });
}

void Messenger::enqueue(Request& request, Order order) {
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
  // Unnamed requests leave the kind out, so that ranks whose calls differ get an error. Checked
  // ones may open in any order, so each needs a key of its own.
  request.key = Digest{}.add(order.channel);
  if (request.name) {
    request.key.add(static_cast<uint64_t>(request.signature.kind)).add(*request.name);
    if (names_.contains(request.key)) {
      throw name_in_flight(request);
    }
  }
  const uint64_t serial = serials_;
  const Entry& entry =
      entries_.try_emplace(serial, request, order, segment_.geometry(), rank_, serial)
          .first->second;
  if (request.name) {
    names_.insert(request.key);
  } else if (order.edges != nullptr) {
    request.key.add(order.edges->number);
  }
  serials_ += entry.errand.message_count() + 1;
  ++in_flight_;
  unchecked_ += order.edges == nullptr ? 0 : 1;
  long_in_flight_ += entry.is_long ? 1 : 0;
  unopened_.push_back(serial);
  open_errands();
}

bool Messenger::drive(const Request& request, Clock::time_point deadline) {
  const Desk& desk = counter_.desk();
  while (!request.finished()) {
    const uint64_t seen = desk.events.load();
    if (!advance() && !request.finished()) {
      // The queue rings no bell of the post's when edges have been gathered.
      const auto until =
          unchecked_.load() > 0 ? std::min(deadline, Clock::now() + kRoundTime) : deadline;
      if (!counter_.desk().bell.wait([&] { return desk.events.load() != seen; }, patience_,
                                     until) &&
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

// Takes one step of the oldest errand that can move. Returns false if none can.
bool Messenger::advance() {
  const std::scoped_lock lock(mutex_);
  if (!lost_because_.empty()) {
    return false;
  }
  // Read first: whatever a rank sent before it was lost must be seen below.
  const bool is_broken = segment_.is_broken();
  const std::vector<bool> has_left = segment_.departures();
  take_in_parcels();
  const size_t unfinished = entries_.size();
  open_errands();
  while (Entry* entry = next_entry()) {
    entry->errand.request().note_start();
    const Errand::Step step = entry->errand.step(counter_);
    entry->errand.request().note_progress();
    if (step == Errand::Step::kMoved) {
      return true;
    }
    ready_.pop_front();
    entry->is_ready = false;
    if (step == Errand::Step::kFinished) {
      finish(*entry, entry->errand.outcome());
      return true;
    }
    if (step == Errand::Step::kHeldBack && !std::exchange(entry->is_held_back, true)) {
      held_back_.push_back(entry->first_serial);
      if (counter_.bytes_out() < segment_.geometry().post_bytes) {
        break;  // The heap itself is full.
      }
    }
  }
  if (is_broken || !has_left.empty()) {
    notice_losses(is_broken, has_left);
  }
  return entries_.size() < unfinished || !ready_.empty();
}

void Messenger::take_in_parcels() {
  for (const Address* address : counter_.collect()) {
    if (const Errand* reader = sorter_.sort(*address)) {
      make_ready(entries_.at(reader->first_serial()));
    }
  }
  counter_.reclaim([this](const Parcel& parcel) {
    const uint64_t serial = parcel.label.serial;
    auto after = entries_.upper_bound(serial);
    if (after != entries_.begin()) {
      Entry& entry = (--after)->second;
      if (serial < entry.first_serial + entry.errand.message_count()) {
        entry.errand.note_return(serial);
        make_ready(entry);
      }
    }
  });
}

void Messenger::open_errands() {
  for (auto next = unopened_.begin(); next != unopened_.end();) {
    Entry& entry = entries_.at(*next);
    if (entry.edges != nullptr && !queue_.poll(*entry.edges)) {
      ++next;
      continue;
    }
    const auto verdict = entry.edges == nullptr ? Request::Status::kDone : check_edges(entry);
    if (verdict != Request::Status::kDone) {
      finish(entry, verdict);
    } else if (entry.errand.open(counter_, sorter_, entry.first_serial)) {
      entry.is_open = true;
      make_ready(entry);
    } else {
      return;  // Later ones must not overtake it.
    }
    next = unopened_.erase(next);
  }
}

Request::Status Messenger::check_edges(Entry& entry) {
  const Request& edges = *std::exchange(entry.edges, nullptr);
  --unchecked_;
  Request& request = entry.errand.request();
  if (edges.status.load() != Request::Status::kDone) {
    request.failure = request.describe() + " cannot start: " + edges.failure;
    return edges.status.load();
  }
  const auto* gathered = reinterpret_cast<const Edge*>(edges.gathered.data());
  if (const auto loose_end = find_loose_end({gathered, edges.gathered.size() / sizeof(Edge)})) {
    request.failure = "ranks disagree about " + request.describe() + ": " + *loose_end;
    return Request::Status::kMismatch;
  }
  return Request::Status::kDone;
}

Messenger::Entry* Messenger::next_entry() {
  while (ready_.empty() && !held_back_.empty() &&
         counter_.bytes_out() < segment_.geometry().post_bytes) {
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
  Request& request = entry.errand.request();
  if (request.name) {
    names_.erase(request.key);
  }
  if (std::exchange(entry.is_held_back, false)) {
    std::erase(held_back_, entry.first_serial);
  }
  --in_flight_;
  long_in_flight_ -= entry.is_long ? 1 : 0;
  entries_.erase(entries_.find(entry.first_serial));
  if (std::exchange(is_wait_published_, false)) {
    segment_.wait_notice(local_rank_, WaitNotice::kErrand).clear();
  }
  request.status.store(status);
  counter_.desk().ring();  // Another thread may be waiting for it.
}

void Messenger::notice_losses(bool is_broken, const std::vector<bool>& has_left) {
  if (is_broken && ready_.empty()) {
    give_up(segment_.abort_reason());
  }
  if (is_broken || !ready_.empty()) {
    return;
  }
  for (auto& [serial, entry] : entries_) {
    const auto awaited = entry.errand.asks_daemon() ? std::vector<int>() : entry.errand.awaited();
    const auto gone = std::ranges::find_if(awaited, [&](int rank) { return has_left[rank]; });
    if (gone != awaited.end() && entry.errand.stop_waiting_for_returns()) {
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
    Request& request = entry.errand.request();
    request.failure = request.describe() + " cannot finish: " + lost_because_;
    finish(entry, Request::Status::kAborted);
  }
}

// The daemon's stall watch reads this. The oldest errand is the likeliest cause of the others'
// wait.
void Messenger::publish_wait() {
  const std::scoped_lock lock(mutex_);
  for (auto& [serial, entry] : entries_) {
    if (const auto awaited = entry.errand.awaited(); !awaited.empty()) {
      segment_.wait_notice(local_rank_, WaitNotice::kErrand)
          .publish(serial, entry.errand.request().describe(), awaited);
      is_wait_published_ = true;
      return;
    }
  }
}

void Messenger::make_progress() {
  become_background_thread("shoal-post");
  const Desk& desk = counter_.desk();
  const auto is_urgent = [this] { return long_in_flight_.load() > 0 && callers_.load() == 0; };
  while (!is_leaving_.load()) {
    is_idle_.store(true);
    progress_bell_.wait([this] { return in_flight_.load() > 0 || is_leaving_.load(); },
                        Patience::kNone, kNever);
    is_idle_.store(false);
    progress_bell_.wait([&] { return is_urgent() || is_leaving_.load(); }, Patience::kNone,
                        Clock::now() + kRoundTime);
    uint64_t seen = desk.events.load();
    while (callers_.load() == 0 && !is_leaving_.load() && advance()) {
      seen = desk.events.load();
    }
    const auto has_news = [&] { return desk.events.load() != seen || !is_urgent(); };
    if (!is_urgent() ||
        !counter_.desk().bell.wait(has_news, patience_, Clock::now() + kRoundTime)) {
      publish_wait();
    }
  }
}

}  // namespace shoal
