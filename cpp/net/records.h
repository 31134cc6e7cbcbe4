#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

// Messages between nodes are runs of records. Their fields travel as they lie in memory, since all
// nodes run one version of Shoal on little-endian processors.

namespace shoal {

class RecordWriter {
 public:
  template <typename... Fields>
  void write(const Fields&... fields) {
    (put(fields), ...);
  }

  std::string bytes;

 private:
  template <typename Plain>
    requires std::is_trivially_copyable_v<Plain>
  void put(const Plain& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void put(std::string_view text) {
    put(uint64_t{text.size()});
    bytes.append(text);
  }
  void put(const std::string& text) { put(std::string_view(text)); }
  template <typename Plain>
  void put(const std::vector<Plain>& values) {
    put(std::string_view(reinterpret_cast<const char*>(values.data()),
                         values.size() * sizeof(Plain)));
  }
};

// Throws std::invalid_argument at the end of the message.
class RecordReader {
 public:
  explicit RecordReader(std::string_view bytes) : rest_(bytes) {}

  template <typename... Fields>
  void read(Fields&... fields) {
    (get(fields), ...);
  }
  template <typename Field>
  Field next() {
    Field field{};
    get(field);
    return field;
  }
  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  std::string_view take(size_t count) {
    if (count > rest_.size()) {
      throw std::invalid_argument("a message from another node is cut short");
    }
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  template <typename Plain>
    requires std::is_trivially_copyable_v<Plain>
  void get(Plain& value) {
    std::memcpy(static_cast<void*>(&value), take(sizeof value).data(), sizeof value);
  }
  void get(std::string_view& text) { text = take(next<uint64_t>()); }
  void get(std::string& text) { text = next<std::string_view>(); }
  template <typename Plain>
  void get(std::vector<Plain>& values) {
    RecordReader inner(next<std::string_view>());
    values.resize(inner.rest().size() / sizeof(Plain));
    for (Plain& value : values) {
      inner.get(value);
    }
  }

  std::string_view rest_;
};

}  // namespace shoal
