#include "net/relay.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <exception>
#include <stdexcept>

#include "base/errors.h"
#include "base/threads.h"
#include "queue/descriptions.h"
#include "queue/join.h"

namespace shoal {
namespace {

// Raise the last byte with any change to the records, or to a Submission.
constexpr uint64_t kFrameFormat = 0x53484F414C4E0002;
// With more than one plan queued the link never idles; with fewer, more requests fuse.
constexpr uint64_t kShipmentsAhead = 2;

// After an abort the ranks take no more records.
template <typename Work>
void unless_aborted(Work work) {
  try {
    work();
  } catch (const PeerLost&) {
    return;
  }
}

}  // namespace

Relay::Relay(std::shared_ptr<const Segment> segment, ZmqSockets sockets, Options options,
             std::vector<ZmqSockets::Frame> early)
    : options_(std::move(options)),
      gateway_(std::move(segment)),
      sockets_(std::move(sockets)),
      sequencer_(options_.sequencer, *this),
      early_(std::move(early)) {
  for (const int child : sequencer_.place().children) {
    connect(child, false);
  }
  if (!sequencer_.is_root()) {
    connect(sequencer_.place().parent, true);
  }
  thread_ = std::thread([this] { serve(); });
}

void Relay::tell(std::string note, bool is_for_all) {
  const std::scoped_lock lock(mutex_);
  if (!is_stopping_) {
    notes_.emplace_back(std::move(note), is_for_all);
    eventfd_write(options_.doorbell, 1);
  }
}

std::vector<Relay::Event> Relay::take_events() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(events_, {});
}

std::optional<std::variant<Relay::Plan, Relay::Opening>> Relay::next_work() {
  std::unique_lock lock(mutex_);
  has_work_.wait(lock, [this] { return is_stopping_ || !work_.empty(); });
  std::optional<std::variant<Plan, Opening>> next;
  if (!is_stopping_) {
    next.emplace(std::move(work_.front()));
    work_.pop_front();
  }
  return next;
}

void Relay::finish_shipment() {
  const std::scoped_lock lock(mutex_);
  shipped_until_ = gateway_.segment().header().log_length.load();
  // Otherwise the root has held nothing back.
  if (shipments_ - shipments_finished_++ >= kShipmentsAhead && !is_stopping_) {
    eventfd_write(options_.doorbell, 1);
  }
}

std::vector<Relay::Waiting> Relay::waiting(Clock::duration age) {
  std::vector<Waiting> found;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, each] : announced_) {
    if (Clock::now() - each.at >= age) {
      found.push_back({each.serial, key, describe(each.request.submission)});
    }
  }
  std::ranges::sort(found, {}, &Waiting::serial);
  return found;
}

std::vector<ZmqSockets::Frame> Relay::stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (is_stopping_.exchange(true)) {
      return {};
    }
  }
  has_work_.notify_all();
  eventfd_write(options_.doorbell, 1);
  thread_.join();
  return std::move(early_);
}

void Relay::serve() {
  become_background_thread("shoal-relay");
  const bool has_parent = !sequencer_.is_root();
  ZmqSockets::Ready ready{.doorbell = false, .children = true, .parent = has_parent};
  for (bool is_first = true, is_last = false; !is_last; is_first = false) {
    try {
      if (is_first) {
        // An empty message tells the parent that this node is listening.
        send({&sequencer_.place().parent, has_parent ? 1U : 0U}, {});
        for (ZmqSockets::Frame& frame : std::exchange(early_, {})) {
          accept(std::move(frame));
        }
      } else {
        Clock::time_point deadline = is_stopping_ ? Clock::now() : kNever;
        for (const auto& [node, neighbour] : neighbours_) {
          deadline = std::min(deadline, neighbour.link.deadline());
        }
        ready = sockets_.wait(options_.doorbell, deadline);
      }
      is_last = is_stopping_;
      work(ready);
    } catch (const std::exception& error) {
      is_last = is_stopping_;
      post({Event::Type::kFailure, -1, error.what()});
    }
  }
}

void Relay::work(ZmqSockets::Ready ready) {
  if (eventfd_t rings = 0; ready.doorbell) {
    eventfd_read(options_.doorbell, &rings);
  }
  announce();
  std::unique_lock lock(mutex_);
  const auto notes = std::exchange(notes_, {});
  lock.unlock();
  for (const auto& [note, is_for_all] : notes) {
    is_for_all ? sequencer_.tell_all(note) : sequencer_.tell_root(note);
  }
  if (ready.children) {
    receive_all(false);
  }
  if (ready.parent) {
    receive_all(true);
  }
  do {
    sequencer_.flush();
  } while (shipments_ - shipments_finished_ < kShipmentsAhead && sequencer_.ship_next());
  for (auto& [node, neighbour] : neighbours_) {
    if (const auto silence = neighbour.link.probe(Clock::now())) {
      const auto seconds = std::chrono::round<std::chrono::seconds>(*silence);
      post({Event::Type::kSilence, node, std::to_string(seconds.count())});
    }
  }
}

void Relay::announce() {
  std::vector<Matched> matched = gateway_.take_matched();
  // Several gain more from being fused.
  const auto streamed = std::ranges::count(matched, Route::kStreamed,
                                           [](const Matched& each) { return each.summary.route; });
  for (Matched& request : matched) {
    const bool is_opened = request.submission.is_opened || (streamed == 1 && try_to_open(request));
    Claim claim{.key = request.key,
                .submission = request.submission,
                .rank = gateway_.segment().rank(0).global_rank,
                .route = request.summary.route,
                .rows = request.rows,
                .openers = is_opened ? own_bit() : 0,
                .sizes = {request.bytes},
                .payload = std::move(request.payload)};
    {
      const std::scoped_lock lock(mutex_);
      announced_.insert_or_assign(claim.key,
                                  Announced{std::move(request), ++serials_, Clock::now()});
    }
    sequencer_.announce(std::move(claim));
  }
}

// This thread writes the record, so that it cannot come after a refusal has finished the request.
bool Relay::try_to_open(const Matched& request) {
  if (request.summary.route != Route::kStreamed || request.summary.kind != Kind::kAllreduce ||
      opening_room_ == 0 || own_bit() == 0 || has_unused_opening_ ||
      shipments_ != shipments_finished_ || gateway_.segment().slowest_cursor() < shipped_until_) {
    return false;
  }
  unless_aborted([&] {
    const Gateway::Instruction start{&request,
                                     {.bytes = std::min(request.bytes, opening_room_.load())}};
    give_work(Opening{start.second.bytes, gateway_.append(Route::kContribute, {&start, 1})});
    has_unused_opening_ = true;
  });
  return has_unused_opening_;
}

void Relay::receive_all(bool from_parent) {
  while (auto frame = sockets_.receive(from_parent)) {
    accept(std::move(*frame));
  }
}

void Relay::accept(ZmqSockets::Frame frame) {
  RecordReader reader(frame.bytes);
  if (RecordReader(reader).next<uint64_t>() != kFrameFormat) {
    throw std::invalid_argument("another node runs a different version of Shoal");
  }
  const auto header = reader.next<FrameHeader>();
  const auto sender = neighbours_.find(header.sender);
  if (header.generation > options_.generation) {
    early_.push_back(std::move(frame));
  } else if (header.generation == options_.generation && sender != neighbours_.end()) {
    sender->second.route = frame.route;
    if (sender->second.link.accept(header, Clock::now())) {
      sequencer_.receive(header.sender, reader.rest());
    }
  }
}

void Relay::connect(int node, bool is_parent) {
  const auto transmit = [this, node](FrameHeader header, std::string_view body) {
    header.format = kFrameFormat;
    header.generation = options_.generation;
    header.sender = options_.sequencer.node;
    const std::string_view head(reinterpret_cast<const char*>(&header), sizeof header);
    sockets_.send(neighbours_.at(node).route, head, body);
  };
  neighbours_.emplace(node, Neighbour{{}, Link(transmit, is_parent)});
}

Matched Relay::take(const Digest& key) {
  const std::scoped_lock lock(mutex_);
  const auto entry = announced_.find(key);
  if (entry == announced_.end()) {
    throw std::invalid_argument("another node has decided on a request that this one lacks");
  }
  Matched request = std::move(entry->second.request);
  announced_.erase(entry);
  return request;
}

void Relay::post(Event event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(std::move(event));
  eventfd_write(options_.event_bell, 1);
}

void Relay::send(std::span<const int> nodes, std::string message) {
  const auto body = std::make_shared<const std::string>(std::move(message));
  for (const int node : nodes) {
    neighbours_.at(node).link.send(body, Clock::now());
  }
}

void Relay::deliver(std::span<const Sequencer::Result> results) {
  std::vector<Matched> requests;
  requests.reserve(results.size());
  for (const Sequencer::Result& result : results) {
    requests.push_back(take(result.key));
  }
  unless_aborted([&] {
    for (size_t index = 0; index < results.size(); ++index) {
      const auto& [key, data, rows, is_refused] = results[index];
      inbox_.add(requests[index], is_refused ? Route::kRefuse : Route::kDeliver, data, rows);
    }
    inbox_.flush();
  });
}

void Relay::delegate(std::span<const Digest> keys) {
  std::deque<Matched> requests;
  std::vector<Gateway::Instruction> plan;
  for (const Digest& key : keys) {
    plan.emplace_back(&requests.emplace_back(take(key)), Window{.finishes = true});
  }
  unless_aborted([&] { static_cast<void>(gateway_.append(Route::kDelegated, plan)); });
}

void Relay::lend(const Digest& key, Openers openers) {
  const Matched request = take(key);
  const Gateway::Instruction loan{&request, {.openers = openers}};
  unless_aborted([&] { static_cast<void>(gateway_.append(Route::kLent, {&loan, 1})); });
}

void Relay::ship(Shipment shipment) {
  std::vector<Matched> requests;
  requests.reserve(shipment.items.size());
  for (const Shipment::Item& item : shipment.items) {
    requests.push_back(take(item.key));
  }
  has_unused_opening_ &= (shipment.openers & own_bit()) == 0;
  ++shipments_;
  give_work(Plan{std::move(shipment), std::move(requests)});
}

void Relay::give_work(std::variant<Plan, Opening> work) {
  {
    const std::scoped_lock lock(mutex_);
    work_.push_back(std::move(work));
  }
  has_work_.notify_one();
}

void Relay::invite(const Digest& key, const Submission& submission) {
  // Only this thread changes the table, so it needs no lock to read it.
  if (!announced_.contains(key)) {
    announce_missing_contribution(gateway_.segment(), {.submission = submission, .key = key});
  }
}

void Relay::hear(int node, std::string_view note) {
  post({Event::Type::kNote, node, std::string(note)});
}

}  // namespace shoal
