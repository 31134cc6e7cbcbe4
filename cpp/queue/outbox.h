#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "request/request.h"

namespace shoal {

// Hands delegated plans to a rank's engine thread, in the order that every rank has them.
class Outbox {
 public:
  // The plan's tickets, and whether to run them. Those of mismatched requests are only forgotten.
  using Entry = std::pair<std::vector<uint64_t>, bool>;

  void push(std::span<Request* const> requests, bool to_run) {
    std::vector<uint64_t> tickets;
    for (const Request* request : requests) {
      if (request->ticket) {
        tickets.push_back(*request->ticket);
      }
    }
    if (!tickets.empty()) {
      const std::scoped_lock lock(mutex_);
      entries_.emplace_back(std::move(tickets), to_run);
      changed_.notify_one();
    }
  }

  // Waits for the next plan. Returns nothing once the rank has left.
  std::optional<Entry> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !entries_.empty(); });
    if (closed_) {
      return std::nullopt;
    }
    Entry entry = std::move(entries_.front());
    entries_.pop_front();
    return entry;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> entries_;
  bool closed_ = false;
};

}  // namespace shoal
