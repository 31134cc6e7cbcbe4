#pragma once

#include <cstddef>
#include <cstdint>

// The part of the binary interface of XLA's foreign functions that Shoal uses.
// https://openxla.org/xla/custom_call

namespace shoal::xla {

struct Extension;

// Each structure begins with this.
struct Head {
  size_t size;
  Extension* extension;
};

struct Version {
  Head head;
  int major_version;
  int minor_version;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

// When a handler is registered, XLA calls it with one of these, and with nothing to compute.
struct Extension {
  static constexpr int kAsksForMetadata = 1;

  size_t size;
  int type;
  Extension* next;
  Metadata* metadata;
};

struct NewError {
  static constexpr int kAborted = 10;

  Head head;
  const char* message;
  int code;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  void* (*create_error)(NewError* error);
};

struct Buffer {
  Head head;
  int dtype;
  void* data;
};

struct Buffers {
  Head head;
  int64_t count;
  const int* kinds;
  Buffer* const* each;
};

struct Scalar {
  int dtype;
  const void* value;
};

// Sorted by name.
struct Attributes {
  Head head;
  int64_t count;
  const int* kinds;
  const void* names;
  const void* const* each;
};

struct CallFrame {
  Head head;
  const Api* api;
  void* context;
  int stage;
  Buffers inputs;
  Buffers outputs;
  Attributes attributes;
};

}  // namespace shoal::xla
