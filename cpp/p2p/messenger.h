#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_set>
#include <vector>

#include "p2p/endpoint.h"
#include "p2p/matcher.h"
#include "p2p/operation.h"
#include "queue/queue.h"

namespace shoal {

// Runs one rank's p2p operations, for one generation. Any thread may call any method.
//
// As in the queue, a waiting thread takes the steps itself, and otherwise a progress thread does.
// Unlike the queue, p2p outlives a rank's orderly exit: the others may be steps behind it, and
// fail only if they need something that it has not sent.
class Messenger {
 public:
  struct Spec {
    std::vector<Round> rounds;
    // Requests on different channels never pair up.
    std::string_view channel;
    // If set, an allgather of every rank's Edges, which is in the queue. Nothing is sent unless
    // they fit together. Nor is anything if it has had a Deal done. The caller keeps it alive.
    Request* edges = nullptr;
  };

  // `doorbell` is as for the queue, but wakes the daemon's endpoint.
  Messenger(Queue& queue, int local_rank, int doorbell);
  ~Messenger();
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;
  Messenger(Messenger&&) = delete;
  Messenger& operator=(Messenger&&) = delete;

  // The ranks from which an unnamed message on the channel waits to be received.
  std::vector<int> senders(std::string_view channel);

  // These four are as the queue's.
  void submit(Request& request, Spec spec);
  bool poll(const Request& request);
  bool wait(const Request& request, Clock::time_point deadline);
  bool submit_and_wait(Request& request, Spec spec, Clock::time_point deadline);

  // Fails what is in flight. Calling it again is harmless.
  void leave();

 private:
  class Caller;
  struct Entry {
    Entry(Request& request, Spec& spec, const Geometry& geometry, int rank, uint64_t serial)
        : operation(request, std::move(spec.rounds), geometry, rank),
          first_serial(serial),
          edges(spec.edges),
          is_long(operation.is_long()) {}

    P2pOperation operation;
    uint64_t first_serial;
    Request* edges;
    bool is_long;
    bool is_open = false;
    bool is_ready = false;
    bool is_held_back = false;
  };

  void enqueue(Request& request, Spec spec);
  bool drive(const Request& request, Clock::time_point deadline);
  bool advance();
  void take_in_chunks();
  void open_operations();
  std::optional<Request::Status> check_edges(Entry& entry);
  Entry* next_entry();
  void make_ready(Entry& entry);
  void finish(Entry& entry, Request::Status status);
  void notice_losses(bool is_broken, const std::vector<bool>& has_left);
  void give_up(const std::string& reason);
  void publish_wait();
  void make_progress();

  Queue& queue_;
  const Segment& segment_;
  const int local_rank_;
  const int rank_;
  const WaitPolicy wait_policy_;

  std::mutex mutex_;
  Endpoint endpoint_;
  MessageMatcher matcher_;
  // By their first serials, and so oldest first. The lists below hold those numbers.
  std::map<uint64_t, Entry> entries_;
  std::list<uint64_t> unopened_;
  std::deque<uint64_t> ready_;
  std::deque<uint64_t> held_back_;
  std::unordered_set<Digest, Digest::Hash> names_;
  uint64_t serials_ = 1;
  bool is_wait_published_ = false;
  std::string lost_because_;

  std::atomic<uint32_t> callers_{0};
  std::atomic<uint32_t> in_flight_{0};
  std::atomic<uint32_t> long_in_flight_{0};
  std::atomic<uint32_t> unchecked_{0};
  std::atomic<bool> is_idle_{true};
  std::atomic<bool> is_leaving_{false};
  Bell progress_bell_;
  std::once_flag left_;
  std::thread progress_thread_;
};

}  // namespace shoal
