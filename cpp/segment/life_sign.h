#pragma once

#include <pthread.h>

#include <atomic>
#include <cerrno>

namespace shoal {

// Tells the daemon of a rank's death at once. Linux frees a process's memory before it closes its
// sockets or signals its parent, which takes tens of milliseconds with torch loaded. It lets go of
// a robust mutex first.
class LifeSign {
 public:
  LifeSign() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mutex_, &attributes);
    pthread_mutexattr_destroy(&attributes);
  }

  // One thread of the rank calls both.
  void raise() {
    pthread_mutex_lock(&mutex_);
    is_raised_.store(true);
  }
  void lower() { pthread_mutex_unlock(&mutex_); }

  [[nodiscard]] bool was_raised() const { return is_raised_.load(); }

  // Waits until a raised sign is lowered or its thread has died, and returns true for a death.
  bool wait_for_end() {
    const int outcome = pthread_mutex_lock(&mutex_);
    if (outcome == 0 || outcome == EOWNERDEAD) {
      pthread_mutex_unlock(&mutex_);
    }
    return outcome != 0;
  }

 private:
  pthread_mutex_t mutex_{};
  std::atomic<bool> is_raised_{false};
};

}  // namespace shoal
