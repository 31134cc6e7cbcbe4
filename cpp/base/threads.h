#pragma once

#include <pthread.h>

#include <csignal>

namespace shoal {

// Signals are for the user's threads, where they interrupt a blocked call.
inline void become_background_thread(const char* name) {
  sigset_t all;
  sigfillset(&all);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
    sigdelset(&all, fault);
  }
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), name);
}

}  // namespace shoal
