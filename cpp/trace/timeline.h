#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/bell.h"

namespace shoal {

// Writes a Chrome trace, with a row for each tensor. Any thread may add events, and a thread of its
// own formats and writes them. The file is never closed with a bracket, so it is whole at any time.
class Timeline {
 public:
  // Stands for whichever thread runs the requests.
  static constexpr uint64_t kExecutor = 0;
  static uint64_t this_thread();

  // Takes over the descriptor.
  explicit Timeline(int descriptor);
  ~Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  Timeline(Timeline&&) = delete;
  Timeline& operator=(Timeline&&) = delete;

  void begin(std::string_view row, std::string_view activity, uint64_t thread,
             Clock::time_point at);
  // Ends the row's innermost activity on that thread.
  void end(std::string_view row, uint64_t thread, Clock::time_point at);

 private:
  struct Event {
    bool begins;
    std::string row;
    std::string activity;
    uint64_t thread;
    Clock::time_point at;
  };

  void add(Event event);
  void write_until_stopped();
  void format(const Event& event, std::string& text);

  const int descriptor_;
  const Clock::time_point origin_ = Clock::now();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Event> events_;
  bool is_stopping_ = false;

  // Only the writer uses these.
  std::unordered_map<std::string, size_t> rows_;
  size_t rows_made_ = 0;
  std::unordered_map<uint64_t, size_t> threads_;
  std::thread writer_;
};

}  // namespace shoal
