#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "gateway/gateway.h"
#include "net/inbox.h"
#include "net/link.h"
#include "net/sequencer.h"
#include "net/zmq_sockets.h"

namespace shoal {

// Joins one node's queue to its neighbours' in the tree, for one generation, on a thread of its
// own. Small requests pass through nothing else in the daemon. Any thread may call any method.
//
// After an abort it goes on passing messages, since other nodes may need them.
class Relay final : Sequencer::Listener {
 public:
  struct Options {
    Sequencer::Options sequencer;
    uint64_t generation = 0;
    // Eventfds that stay the caller's. The ranks ring the first, and this rings the other for an
    // event.
    int doorbell = -1;
    int event_bell = -1;
  };

  struct Event {
    enum class Type : uint8_t { kNote, kSilence, kFailure };
    Type type;
    // A note's sender, or -1 if it is for all; the neighbour that is silent.
    int node;
    // The note; the seconds of silence; what has failed.
    std::string text;
  };

  struct Waiting {
    uint64_t serial;
    Digest key;
    std::string what;
  };

  // The frames are those that came too early for the last generation.
  Relay(std::shared_ptr<const Segment> segment, ZmqSockets sockets, Options options,
        std::vector<ZmqSockets::Frame> early);
  ~Relay() override { stop(); }
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  Relay(Relay&&) = delete;
  Relay& operator=(Relay&&) = delete;

  // For the root, or from the root for all.
  void tell(std::string note, bool is_for_all);
  std::vector<Event> take_events();

  // A plan, and this node's part in each item.
  struct Plan {
    Shipment shipment;
    std::vector<Matched> requests;
  };
  // The start of a request, which lies in the exchange once the log has been run so far.
  struct Opening {
    uint64_t bytes;
    uint64_t position;
  };
  // Waits for the engine's next work. Nothing once stopped.
  std::optional<std::variant<Plan, Opening>> next_work();
  // From now on, up to so many bytes at the start of the exchange are for openings.
  void allow_openings(size_t room) { opening_room_ = room; }
  void finish_shipment();
  [[nodiscard]] uint64_t shipments() const { return shipments_; }

  // The requests that this node has had for at least so long, and that lack others. Oldest first.
  std::vector<Waiting> waiting(Clock::duration age);

  // Sends what is left. The generation must have aborted, or the thread may be waiting for a rank.
  // Returns the frames of later generations.
  std::vector<ZmqSockets::Frame> stop();

 private:
  struct Announced {
    Matched request;
    uint64_t serial;
    Clock::time_point at;
  };
  struct Neighbour {
    std::string route;
    Link link;
  };

  void serve();
  void work(ZmqSockets::Ready ready);
  void announce();
  bool try_to_open(const Matched& request);
  void give_work(std::variant<Plan, Opening> work);
  void receive_all(bool from_parent);
  void accept(ZmqSockets::Frame frame);
  void connect(int node, bool is_parent);
  Matched take(const Digest& key);
  void post(Event event);
  [[nodiscard]] Openers own_bit() const {
    return options_.sequencer.nodes <= kMostOpeningNodes
               ? Openers{1} << static_cast<unsigned>(options_.sequencer.node)
               : 0;
  }

  void send(std::span<const int> nodes, std::string message) override;
  void deliver(std::span<const Sequencer::Result> results) override;
  void delegate(std::span<const Digest> keys) override;
  void lend(const Digest& key, Openers openers) override;
  void ship(Shipment shipment) override;
  void invite(const Digest& key, const Submission& submission) override;
  void hear(int node, std::string_view note) override;

  const Options options_;
  const Gateway gateway_;
  // Only the thread uses these.
  ZmqSockets sockets_;
  Inbox inbox_{gateway_};
  Sequencer sequencer_;
  std::map<int, Neighbour> neighbours_;
  std::vector<ZmqSockets::Frame> early_;
  uint64_t serials_ = 0;
  // It stays set if the request is refused, since the peers then keep its bytes for good.
  bool has_unused_opening_ = false;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::unordered_map<Digest, Announced, Digest::Hash> announced_;
  std::vector<std::pair<std::string, bool>> notes_;
  std::vector<Event> events_;
  std::deque<std::variant<Plan, Opening>> work_;
  std::atomic<size_t> opening_room_{0};
  // The log's length at the end of the last shipment.
  std::atomic<uint64_t> shipped_until_{0};
  std::atomic<uint64_t> shipments_{0};
  std::atomic<uint64_t> shipments_finished_{0};
  std::atomic<bool> is_stopping_{false};
  std::thread thread_;
};

}  // namespace shoal
