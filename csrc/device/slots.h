// Deferred scans: a device fills slots in its own time, and the host reads them all at once.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "scan/bits.h"

namespace anomaly::device {

struct Config {
  std::string nvrtc_path, torch_cuda_path, kernel_source, bits_source;
  bool force_aten = false;             // an empty nvrtc_path means the same
  std::function<bool()> is_capturing;  // asked only on the ATen path, where torch's C++ cannot say
  std::function<void(const std::string&)> warn;
};

// Call it before any Slots is used. `load` is called when a CUDA or ROCm device is first used or
// there is a warning to give. It and the functions in its Config run inside calls to Slots, under
// whatever lock the caller holds.
void configure(std::function<Config()> load);

struct Reading {
  scan::Tally tally;
  bool counted;  // if not, each count is only 0 or 1
};

// One for each device. Not thread-safe. The ops it runs are hidden from autograd, autocast,
// functorch, tracers and modes, but RecordFunction callbacks do see them.
class Slots {
 public:
  // Cheap: the set-up and the self-check wait for the first use outside a capture.
  explicit Slots(c10::Device device);
  Slots(Slots&&) noexcept;
  ~Slots();

  // Whether the current stream, or one with scans not yet read, is being captured into a graph.
  // If so, do not scan or read.
  bool capturing();

  size_t size() const;  // slots in use
  size_t room() const;  // slots left

  // Fills the next tensors.size() slots later, on the current stream, with no sync and keeping no
  // tensor. The tensors are plain (see views.h) and not empty, and there must be room for them.
  // On the ATen path, `largest` is infinity for a tensor with Inf in it, unless `measure` is set.
  // If it throws, as when the device is out of memory, it has used no slot.
  void scan(c10::ArrayRef<at::Tensor> tensors, bool measure);

  // Waits once, for every stream that scan() used, and empties the slots.
  std::vector<Reading> read();

  const char* method();  // "cuda" or "aten"

 private:
  class State;
  std::unique_ptr<State> state_;
};

// How many reads have waited for a device so far, for tests.
uint64_t host_reads();

}  // namespace anomaly::device
