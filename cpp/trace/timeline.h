#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/bell.h"

namespace shoal {

// Writes a Chrome trace, with a row for each tensor. Any thread may add events, and a
// thread of its own formats and writes them. Each ends a line, so the file is whole at any time.
class Timeline {
 public:
  struct Options {
    // Whether the file ends with a bracket once it is closed, which BlueFog's never does.
    bool ends_as_json = false;
    bool marks_plans = false;
    // For messages.
    std::string path;
  };

  // What a request that has run adds to its row.
  struct Run {
    Clock::time_point submitted_at;
    Clock::time_point started_at;
    // The requests in its plan.
    uint32_t fused = 1;
  };

  // Takes over the descriptor.
  Timeline(int descriptor, Options options);
  ~Timeline() { close(); }
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  Timeline(Timeline&&) = delete;
  Timeline& operator=(Timeline&&) = delete;

  static uint64_t this_thread();

  void begin(std::string_view row, std::string_view activity, uint64_t thread,
             Clock::time_point at);
  // Ends the row's innermost activity on that thread.
  void end(std::string_view row, uint64_t thread, Clock::time_point at);
  // In each row, ends an activity if `ends`, and begins the next if it has a name. The byte 0xFF,
  // which no text has, follows each row.
  void switch_rows(std::string_view rows, bool ends, std::string_view next);
  // The row and the activities are named after the request's kind, such as "neighbor_allreduce".
  void begin_request(std::string_view kind, std::string_view name, uint64_t thread,
                     Clock::time_point at);
  // `run` has no times if it did not run.
  void end_request(std::string_view kind, std::string_view name, uint64_t thread, const Run& run,
                   Clock::time_point at);
  // Metadata. `arguments` is a JSON object.
  void note(std::string_view name, std::string_view arguments);

  // Returns once the events so far are in the file.
  void catch_up();
  // Writes what is left. Later events are dropped.
  void close();

 private:
  enum class Type : uint8_t {
    kBegin,
    kEnd,
    kBeginEach,
    kSwitchEach,
    kBeginRequest,
    kEndRequest,
    kNote
  };
  // Its row and its activity follow those of the event before, in the batch's text.
  struct Event {
    Type type = Type::kBegin;
    size_t row_bytes = 0;
    size_t activity_bytes = 0;
    uint64_t thread = 0;
    Clock::time_point at;
    Run run;
  };
  struct Batch {
    std::vector<Event> events;
    std::string text;
  };

  void add(Type type, std::string_view row, std::string_view activity, uint64_t thread,
           Clock::time_point at, const Run& run);
  void wait_until_written(std::unique_lock<std::mutex>& lock, uint64_t count);
  void write_until_stopped();
  void format(const Event& event, std::string_view row, std::string_view activity);
  void format_edges(const Event& event, std::string_view row, bool ends,
                    std::optional<std::string_view> next);
  void format_request(const Event& event, std::string_view name, std::string_view kind);
  void format_run(const Event& event, size_t row, std::string_view operation);
  size_t number_row(std::string_view row);
  // The fields that end a line. It is valid until the next call.
  std::string_view place(size_t row, uint64_t thread, Clock::time_point at);
  void flush();

  const int descriptor_;
  const Options options_;
  const Clock::time_point origin_ = Clock::now();
  std::mutex mutex_;
  std::condition_variable changed_;
  Batch filling_;
  uint64_t added_ = 0;
  uint64_t written_ = 0;
  // The most that any thread has waited for.
  uint64_t wanted_ = 0;
  bool is_stopping_ = false;

  // Only the writer uses these.
  Batch writing_;
  std::string text_;
  std::string place_;
  std::string row_;
  std::string request_row_;
  std::string operation_;
  bool has_failed_ = false;
  std::unordered_map<std::string, size_t> rows_;
  size_t rows_made_ = 0;
  std::unordered_map<uint64_t, size_t> threads_;
  std::thread writer_;
};

}  // namespace shoal
