#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>

namespace shoal {

// Private memory for a result, whose size may be known only once the request has matched.
class Block {
 public:
  Block() = default;
  // Holds nothing if the memory cannot be had: the executor must keep serving its peers.
  explicit Block(size_t bytes);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] size_t size() const { return size_; }

 private:
  struct Free {
    size_t spare_bytes;  // Not zero if the memory is worth keeping.
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Free> data_;
  size_t size_ = 0;
};

}  // namespace shoal
