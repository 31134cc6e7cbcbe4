#include "trace/timeline.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <iterator>
#include <system_error>
#include <utility>

#include "base/threads.h"

namespace shoal {
namespace {

constexpr std::chrono::milliseconds kWriteInterval{50};
// A longer wait for the disk is reported.
constexpr std::chrono::seconds kWriteTimeout{10};
// With so many unwritten, those who add more wait for the disk.
constexpr size_t kMostEvents = 1U << 12U;
// Stands for whichever thread runs the requests.
constexpr uint64_t kExecutor = 0;
// Each unnamed request has a row, so old ones must be forgotten.
constexpr size_t kMostRows = 1U << 17U;

constexpr std::string_view kEnd = R"({"ph": "E")";

void append_json(std::string& json, std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  json += '"';
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    if (code < 0x20 || character == '"' || character == '\\') {
      json += {'\\', 'u', '0', '0', kDigits[code / 16], kDigits[code % 16]};
    } else {
      json += character;
    }
  }
  json += '"';
}

// The same moments for all ranks of a machine. Where cores are full a write delays its rank, and so
// every rank; writes that coincide do that once.
Clock::time_point next_write_time() {
  const auto now = Clock::now();
  return now + kWriteInterval - (now.time_since_epoch() % kWriteInterval);
}

void say(const std::string& what) { std::fputs(("shoal: " + what + "\n").c_str(), stderr); }

}  // namespace

uint64_t Timeline::this_thread() {
  static std::atomic<uint64_t> threads{kExecutor};
  thread_local const uint64_t number = ++threads;
  return number;
}

Timeline::Timeline(int descriptor, Options options)
    : descriptor_(descriptor),
      options_(std::move(options)),
      writer_([this] { write_until_stopped(); }) {}

void Timeline::catch_up() {
  std::unique_lock lock(mutex_);
  wait_until_written(lock, added_);
}

void Timeline::close() {
  {
    std::unique_lock lock(mutex_);
    if (std::exchange(is_stopping_, true)) {
      return;
    }
    wait_until_written(lock, added_);
  }
  changed_.notify_all();
  writer_.join();
  ::close(descriptor_);
}

void Timeline::begin(std::string_view row, std::string_view activity, uint64_t thread,
                     Clock::time_point at) {
  add(Type::kBegin, row, activity, thread, at, {});
}

void Timeline::end(std::string_view row, uint64_t thread, Clock::time_point at) {
  add(Type::kEnd, row, {}, thread, at, {});
}

void Timeline::switch_rows(std::string_view rows, bool ends, std::string_view next) {
  add(ends ? Type::kSwitchEach : Type::kBeginEach, rows, next, this_thread(), Clock::now(), {});
}

void Timeline::begin_request(std::string_view kind, std::string_view name, uint64_t thread,
                             Clock::time_point at) {
  add(Type::kBeginRequest, name, kind, thread, at, {});
}

void Timeline::end_request(std::string_view kind, std::string_view name, uint64_t thread,
                           const Run& run, Clock::time_point at) {
  add(Type::kEndRequest, name, kind, thread, at, run);
}

void Timeline::note(std::string_view name, std::string_view arguments) {
  add(Type::kNote, name, arguments, kExecutor, {}, {});
}

void Timeline::add(Type type, std::string_view row, std::string_view activity, uint64_t thread,
                   Clock::time_point at, const Run& run) {
  std::unique_lock lock(mutex_);
  if (added_ - written_ == kMostEvents / 2) {
    changed_.notify_all();
  }
  while (added_ - written_ == kMostEvents) {
    wait_until_written(lock, written_ + 1);
  }
  if (!is_stopping_) {
    ++added_;
    filling_.events.push_back({type, row.size(), activity.size(), thread, at, run});
    filling_.text.append(row).append(activity);
  }
}

void Timeline::wait_until_written(std::unique_lock<std::mutex>& lock, uint64_t count) {
  const auto is_written = [&] { return written_ >= count; };
  wanted_ = std::max(wanted_, count);
  changed_.notify_all();
  if (!changed_.wait_for(lock, kWriteTimeout, is_written)) {
    say("waiting for the disk to take the timeline " + options_.path);
    changed_.wait(lock, is_written);
  }
}

void Timeline::write_until_stopped() {
  become_background_thread("shoal-timeline");
  text_ = "[\n";
  std::unique_lock lock(mutex_);
  while (!is_stopping_ || written_ < added_) {
    changed_.wait_until(lock, next_write_time(), [this] {
      return is_stopping_ || written_ < wanted_ || added_ - written_ > kMostEvents / 2;
    });
    const uint64_t end = added_;
    std::swap(filling_, writing_);
    lock.unlock();
    std::string_view rest = writing_.text;
    for (const Event& event : writing_.events) {
      format(event, rest.substr(0, event.row_bytes),
             rest.substr(event.row_bytes, event.activity_bytes));
      rest.remove_prefix(event.row_bytes + event.activity_bytes);
    }
    writing_.events.clear();
    writing_.text.clear();
    flush();
    lock.lock();
    written_ = end;
    changed_.notify_all();
  }
  text_ += options_.ends_as_json ? R"({"name": "stopped", "ph": "M", "pid": 0, "args": {}}])"
                                   "\n"
                                 : "";
  flush();
}

void Timeline::flush() {
  for (std::string_view rest = text_; !rest.empty() && !has_failed_;) {
    if (const ssize_t written = write(descriptor_, rest.data(), rest.size()); written >= 0) {
      rest.remove_prefix(written);
    } else {
      // A full disk must not stop training. Events after a gap could not be read.
      const std::string cause = std::generic_category().message(errno);
      has_failed_ = true;
      say("cannot write the timeline " + options_.path + ": " + cause +
          "; the job goes on without it");
    }
  }
  text_.clear();
}

void Timeline::format(const Event& event, std::string_view row, std::string_view activity) {
  if (event.type == Type::kNote) {
    append_json(text_.append(R"({"name": )"), row);
    text_.append(R"(, "ph": "M", "pid": 0, "args": )").append(activity).append("},\n");
  } else if (event.type == Type::kBeginRequest || event.type == Type::kEndRequest) {
    format_request(event, row, activity);
  } else if (event.type == Type::kBegin) {
    format_edges(event, row, false, activity);
  } else if (event.type == Type::kEnd) {
    format_edges(event, row, true, std::nullopt);
  } else {
    for (size_t end = 0; (end = row.find('\xFF')) != std::string_view::npos;) {
      format_edges(event, row.substr(0, end), event.type == Type::kSwitchEach,
                   activity.empty() ? std::nullopt : std::optional(activity));
      row.remove_prefix(end + 1);
    }
  }
}

void Timeline::format_edges(const Event& event, std::string_view row, bool ends,
                            std::optional<std::string_view> next) {
  const std::string_view where = place(number_row(row), event.thread, event.at);
  if (ends) {
    text_.append(kEnd).append(where);
  }
  if (next) {
    append_json(text_.append(R"({"ph": "B", "name": )"), *next);
    text_.append(where);
  }
}

void Timeline::format_request(const Event& event, std::string_view name, std::string_view kind) {
  constexpr std::string_view kPrefix = "ENQUEUE_";
  std::ranges::replace(request_row_.assign(kind), '_', '.');
  request_row_.append(".").append(name);
  std::ranges::transform(kind, std::back_inserter(operation_.assign(kPrefix)),
                         [](char letter) { return static_cast<char>(std::toupper(letter)); });
  if (event.type == Type::kBeginRequest) {
    format_edges(event, request_row_, false, operation_);
    return;
  }
  if (event.run.submitted_at != Clock::time_point()) {
    format_run(event, number_row(request_row_),
               std::string_view(operation_).substr(kPrefix.size()));
  }
  format_edges(event, request_row_, true, std::nullopt);
}

// The names are Horovod's and BlueFog's, whose scripts search for them.
void Timeline::format_run(const Event& event, size_t row, std::string_view operation) {
  const Run& run = event.run;
  std::string_view where = place(row, kExecutor, run.submitted_at);
  const auto open = [&](std::string_view prefix, std::string_view name) {
    text_.append(R"({"ph": "B", "name": ")").append(prefix).append(name).append("\"").append(where);
  };
  open("NEGOTIATE_", operation);
  where = place(row, kExecutor, run.started_at);
  text_.append(kEnd).append(where);
  if (options_.marks_plans) {
    text_.append(R"({"ph": "i", "name": "CYCLE_START", "s": "t")").append(where);
  }
  for (const std::string_view prefix : {"", "PROC_", "MPI_"}) {
    open(prefix, operation);
  }
  if (run.fused > 1) {
    open("FUSION_OF_", std::to_string(run.fused));
  }
  open("", "COMMUNICATE");
  where = place(row, kExecutor, event.at);
  for (int level = run.fused > 1 ? 5 : 4; level > 0; --level) {
    text_.append(kEnd).append(where);
  }
}

size_t Timeline::number_row(std::string_view row) {
  if (rows_.size() >= kMostRows) {
    rows_.clear();
  }
  const auto [entry, is_new] = rows_.try_emplace(row_.assign(row), rows_made_ + 1);
  if (is_new) {
    const std::string pid = std::to_string(++rows_made_);
    const std::string about = R"(", "ph": "M", "pid": )" + pid + R"(, "args": {")";
    append_json(text_ += R"({"name": "process_name)" + about + R"(name": )", row);
    text_ += "}},\n";
    text_ += R"({"name": "process_sort_index)" + about + R"(sort_index": )" + pid + "}},\n";
  }
  return entry->second;
}

std::string_view Timeline::place(size_t row, uint64_t thread, Clock::time_point at) {
  const size_t tid = threads_.try_emplace(thread, threads_.size() + 1).first->second;
  const auto micros = std::chrono::duration_cast<std::chrono::microseconds>(at - origin_);
  place_.assign(R"(, "ts": )").append(std::to_string(micros.count()));
  place_.append(R"(, "pid": )").append(std::to_string(row));
  return place_.append(R"(, "tid": )").append(std::to_string(tid)).append("},\n");
}

}  // namespace shoal
