#include "trace/timeline.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "base/threads.h"

namespace shoal {
namespace {

constexpr std::chrono::milliseconds kWriteInterval{50};
// A longer wait for the disk is reported.
constexpr std::chrono::seconds kWriteTimeout{10};
// When it is full, those who add more wait for the disk.
constexpr size_t kRingEvents = 1U << 11U;
// Stands for whichever thread runs the requests.
constexpr uint64_t kExecutor = 0;
// Each unnamed request has a row, so old ones must be forgotten.
constexpr size_t kMostRows = 1U << 17U;

std::string json_string(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string json = "\"";
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    if (code < 0x20 || character == '"' || character == '\\') {
      json += {'\\', 'u', '0', '0', kDigits[code / 16], kDigits[code % 16]};
    } else {
      json += character;
    }
  }
  return json + '"';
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
      ring_(kRingEvents),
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

void Timeline::add_run(std::string_view row, std::string_view operation, const Run& run,
                       Clock::time_point end) {
  add(Type::kRun, row, operation, kExecutor, end, run);
}

void Timeline::note(std::string_view name, std::string_view arguments) {
  add(Type::kNote, name, arguments, kExecutor, {}, {});
}

void Timeline::add(Type type, std::string_view row, std::string_view activity, uint64_t thread,
                   Clock::time_point at, const Run& run) {
  std::unique_lock lock(mutex_);
  if (added_ - written_ == ring_.size() / 2) {
    changed_.notify_all();
  }
  while (added_ - written_ == ring_.size()) {
    wait_until_written(lock, written_ + 1);
  }
  if (!is_stopping_) {
    Event& event = ring_[added_++ % ring_.size()];
    event.type = type;
    event.row = row;
    event.activity = activity;
    event.thread = thread;
    event.at = at;
    event.run = run;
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
    changed_.wait_for(lock, kWriteInterval, [this] {
      return is_stopping_ || written_ < wanted_ || added_ - written_ > ring_.size() / 2;
    });
    const uint64_t end = added_;
    lock.unlock();
    for (uint64_t next = written_; next < end; ++next) {
      format(ring_[next % ring_.size()]);
    }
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

void Timeline::format(const Event& event) {
  if (event.type == Type::kNote) {
    text_ += R"({"name": )" + json_string(event.row) + R"(, "ph": "M", "pid": 0, "args": )" +
             event.activity + "},\n";
    return;
  }
  const size_t row = number_row(event.row);
  if (event.type == Type::kRun) {
    format_run(event, row);
    return;
  }
  text_ += event.type == Type::kBegin ? R"({"ph": "B", "name": )" + json_string(event.activity)
                                      : R"({"ph": "E")";
  finish_line(row, event.thread, event.at);
}

// The names are Horovod's and BlueFog's, whose scripts search for them.
void Timeline::format_run(const Event& event, size_t row) {
  const Run& run = event.run;
  const auto open = [&](std::string_view prefix, std::string_view name, Clock::time_point at) {
    text_.append(R"({"ph": "B", "name": ")").append(prefix).append(name).append("\"");
    finish_line(row, kExecutor, at);
  };
  const auto shut = [&](int levels, Clock::time_point at) {
    for (int level = 0; level < levels; ++level) {
      text_ += R"({"ph": "E")";
      finish_line(row, kExecutor, at);
    }
  };
  open("NEGOTIATE_", event.activity, run.submitted_at);
  shut(1, run.started_at);
  if (options_.marks_plans) {
    text_ += R"({"ph": "i", "name": "CYCLE_START", "s": "t")";
    finish_line(row, kExecutor, run.started_at);
  }
  for (const std::string_view prefix : {"", "PROC_", "MPI_"}) {
    open(prefix, event.activity, run.started_at);
  }
  if (run.fused > 1) {
    open("FUSION_OF_", std::to_string(run.fused), run.started_at);
  }
  open("", "COMMUNICATE", run.started_at);
  shut(run.fused > 1 ? 5 : 4, event.at);
}

size_t Timeline::number_row(const std::string& row) {
  if (rows_.size() >= kMostRows) {
    rows_.clear();
  }
  const auto [entry, is_new] = rows_.try_emplace(row, rows_made_ + 1);
  if (is_new) {
    const std::string pid = std::to_string(++rows_made_);
    const std::string about = R"(", "ph": "M", "pid": )" + pid + R"(, "args": {")";
    text_ += R"({"name": "process_name)" + about + R"(name": )" + json_string(row) + "}},\n";
    text_ += R"({"name": "process_sort_index)" + about + R"(sort_index": )" + pid + "}},\n";
  }
  return entry->second;
}

void Timeline::finish_line(size_t row, uint64_t thread, Clock::time_point at) {
  const size_t tid = threads_.try_emplace(thread, threads_.size() + 1).first->second;
  const auto micros = std::chrono::duration_cast<std::chrono::microseconds>(at - origin_);
  text_.append(R"(, "ts": )").append(std::to_string(micros.count()));
  text_.append(R"(, "pid": )").append(std::to_string(row));
  text_.append(R"(, "tid": )").append(std::to_string(tid)).append("},\n");
}

}  // namespace shoal
