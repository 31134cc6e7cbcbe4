#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <system_error>

namespace shoal {

// memfd_create, which the glibc that conda's compilers may build against lacks.
inline int create_memory_file(const char* name) {
  constexpr unsigned kCloseOnExec = 1;
  return static_cast<int>(syscall(SYS_memfd_create, name, kCloseOnExec));
}

// A part of a file in shared memory. It holds no descriptor, so a process can have thousands.
class Mapping {
 public:
  Mapping(int descriptor, uint64_t offset, size_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor,
                   static_cast<off_t>(offset))) {
    check(data_);
  }
  ~Mapping() { munmap(data_, bytes_); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  Mapping(Mapping&&) = delete;
  Mapping& operator=(Mapping&&) = delete;

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(data_); }
  [[nodiscard]] size_t size() const { return bytes_; }

  void keep_from_children() const { madvise(data_, bytes_, MADV_DONTFORK); }

  // Takes in more of the file. The memory may move.
  void grow(size_t bytes) {
    data_ = check(mremap(data_, bytes_, bytes, MREMAP_MAYMOVE));
    bytes_ = bytes;
  }

  // Kernels before 5.14 refuse, and then the pages come one by one.
  void populate(size_t from, size_t bytes) const {
    constexpr int kPopulateWrite = 23;  // Older headers lack MADV_POPULATE_WRITE.
    madvise(data() + from, bytes, kPopulateWrite);
  }

  // Gives the memory back to the system, in every process. It then reads as zeros.
  void discard(size_t from = 0) const {
    if (from < bytes_) {
      madvise(data() + from, bytes_ - from, MADV_REMOVE);
    }
  }

 private:
  static void* check(void* data) {
    if (data == MAP_FAILED) {
      throw std::system_error(errno, std::generic_category(),
                              "cannot map the node's shared memory");
    }
    return data;
  }

  size_t bytes_;
  void* data_;
};

}  // namespace shoal
