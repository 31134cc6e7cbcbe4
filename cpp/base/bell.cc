#include "base/bell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <ctime>

namespace shoal {

// std::atomic::wait will not do: it is private to one process and takes no deadline.

void Bell::wake_all() { syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

bool Bell::sleep(uint32_t seen, Clock::time_point deadline) {
  const auto since_boot = deadline.time_since_epoch();
  const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(since_boot);
  const timespec until{.tv_sec = seconds.count(),
                       .tv_nsec = std::chrono::nanoseconds(since_boot - seconds).count()};
  const auto outcome =
      syscall(SYS_futex, &word_, FUTEX_WAIT_BITSET, seen, deadline == kNever ? nullptr : &until,
              nullptr, FUTEX_BITSET_MATCH_ANY);
  return outcome == 0 || errno == EAGAIN;
}

}  // namespace shoal
