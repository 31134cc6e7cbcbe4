#include "trace/timeline.h"

#include <unistd.h>

#include <utility>

#include "base/threads.h"

namespace shoal {
namespace {

constexpr std::chrono::milliseconds kWriteInterval{10};
// Beyond this many unwritten events, those who add more wait for the disk.
constexpr size_t kMostEvents = 1U << 16U;
// Each unnamed request has a row, so old ones must be forgotten.
constexpr size_t kMostRows = 1U << 17U;

std::string quoted(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string json = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || letter == '"' || letter == '\\') {
      json += {'\\', 'u', '0', '0', kDigits[code / 16], kDigits[code % 16]};
    } else {
      json += letter;
    }
  }
  return json + '"';
}

}  // namespace

uint64_t Timeline::this_thread() {
  static std::atomic<uint64_t> threads{kExecutor};
  thread_local const uint64_t number = ++threads;
  return number;
}

Timeline::Timeline(int descriptor)
    : descriptor_(descriptor), writer_([this] { write_until_stopped(); }) {}

Timeline::~Timeline() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_all();
  writer_.join();
  close(descriptor_);
}

void Timeline::begin(std::string_view row, std::string_view activity, uint64_t thread,
                     Clock::time_point at) {
  add({true, std::string(row), std::string(activity), thread, at});
}

void Timeline::end(std::string_view row, uint64_t thread, Clock::time_point at) {
  add({false, std::string(row), {}, thread, at});
}

void Timeline::add(Event event) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return events_.size() < kMostEvents; });
  events_.push_back(std::move(event));
}

void Timeline::write_until_stopped() {
  become_background_thread("shoal-timeline");
  std::string text = "[\n";
  std::vector<Event> taken;
  for (bool is_last_round = false; !is_last_round; taken.clear(), text.clear()) {
    {
      std::unique_lock lock(mutex_);
      is_last_round = changed_.wait_for(lock, kWriteInterval, [this] { return is_stopping_; });
      taken.swap(events_);
    }
    changed_.notify_all();
    for (const Event& event : taken) {
      format(event, text);
    }
    for (std::string_view rest = text; !rest.empty();) {
      const ssize_t written = write(descriptor_, rest.data(), rest.size());
      rest.remove_prefix(written > 0 ? written
                                     : rest.size());  // A full disk must not stop training.
    }
  }
}

void Timeline::format(const Event& event, std::string& text) {
  if (rows_.size() >= kMostRows) {
    rows_.clear();
  }
  const auto [row, is_new] = rows_.try_emplace(event.row, rows_made_ + 1);
  const std::string pid = std::to_string(row->second);
  if (is_new) {
    ++rows_made_;
    const std::string about = R"(", "ph": "M", "pid": )" + pid + R"(, "args": {")";
    text += R"({"name": "process_name)" + about + R"(name": )" + quoted(event.row) + "}},\n";
    text += R"({"name": "process_sort_index)" + about + R"(sort_index": )" + pid + "}},\n";
  }
  const size_t tid = threads_.try_emplace(event.thread, threads_.size() + 1).first->second;
  const auto micros = std::chrono::duration_cast<std::chrono::microseconds>(event.at - origin_);
  text += event.begins ? R"({"ph": "B", "name": )" + quoted(event.activity) : R"({"ph": "E")";
  text += R"(, "ts": )" + std::to_string(micros.count()) + R"(, "pid": )" + pid + R"(, "tid": )" +
          std::to_string(tid) + "},\n";
}

}  // namespace shoal
