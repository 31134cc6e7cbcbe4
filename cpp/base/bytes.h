#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace shoal {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = kKiB * kKiB;
// The largest that Linux uses, so that parts of a file can be mapped apart anywhere.
constexpr size_t kLargestPage = 64 * kKiB;
constexpr size_t kCacheLine = 64;
// Intel's prefetcher pulls lines in pairs, so words with different writers sit this far apart.
constexpr size_t kFalseSharingRange = 2 * kCacheLine;

constexpr size_t ceil_div(size_t value, size_t unit) { return (value + unit - 1) / unit; }
constexpr size_t round_up(size_t value, size_t unit) { return ceil_div(value, unit) * unit; }

// Text that can live in shared memory. What does not fit is cut and ends in "...".
template <size_t Capacity>
class FixedText {
 public:
  void assign(std::string_view text) {
    length_ = static_cast<uint16_t>(std::min(text.size(), Capacity));
    std::copy_n(text.begin(), length_, chars_.begin());
    if (text.size() > Capacity) {
      size_t cut = Capacity - 3;
      while (cut > 0 && (static_cast<unsigned char>(text[cut]) & 0xC0U) == 0x80U) {
        --cut;  // Never split a UTF-8 sequence.
      }
      std::fill_n(chars_.begin() + cut, 3, '.');
      length_ = static_cast<uint16_t>(cut + 3);
    }
  }
  [[nodiscard]] std::string_view view() const { return {chars_.data(), length_}; }

 private:
  uint16_t length_ = 0;
  std::array<char, Capacity> chars_;
};

// A 128-bit fingerprint that is the same in every process. It guards against accidents only:
// ranks of one job trust each other.
struct Digest {
  uint64_t low = 0x243F6A8885A308D3;
  uint64_t high = 0x13198A2E03707344;

  Digest& add(uint64_t word) {
    low = scramble(low ^ word);
    high = scramble(high + low) ^ word;
    return *this;
  }

  Digest& add(std::string_view text) {
    add(text.size());
    for (size_t at = 0; at < text.size(); at += sizeof(uint64_t)) {
      uint64_t word = 0;
      std::memcpy(&word, &text[at], std::min(sizeof word, text.size() - at));
      add(word);
    }
    return *this;
  }

  bool operator==(const Digest&) const = default;

  struct Hash {
    size_t operator()(const Digest& digest) const noexcept { return digest.low; }
  };

 private:
  static uint64_t scramble(uint64_t word) {
    word = (word ^ (word >> 32U)) * 0x9E3779B97F4A7C15;
    word = (word ^ (word >> 29U)) * 0xBF58476D1CE4E5B9;
    return word ^ (word >> 32U);
  }
};

}  // namespace shoal
