// The kernel and its slots on one CUDA device, through the driver API.
//
// Any one thread at a time may call it, whichever context is current there, if any. Failures throw
// std::runtime_error. What it holds on the device stays until the process ends, since a kernel may
// still be writing there, and the driver may be gone by the time destructors run.
#pragma once

#include <cstddef>

#include "scan/batcher.h"
#include "scan/driver.h"
#include "scan/nvrtc.h"

namespace anomaly::scan {

class Gpu {
 public:
  using Stream = Driver::Handle;

  explicit Gpu(int ordinal);

  // Whether work put on this stream would disturb a graph capture. It may be asked before load(),
  // and nothing below may be called while it is true.
  bool capturing(Stream stream) const;

  // Compiles and loads the kernel, and makes `capacity` empty slots. Waits for the stream.
  void load(const std::string& nvrtc_path, const KernelSource& source, size_t capacity,
            Stream stream);

  // Tallies the views into the empty slots from `first_slot` on, without waiting.
  void scan(const View* views, size_t count, size_t first_slot, Stream stream) const;

  // Waits for the stream, and empties the first `count` slots. The result, which is what they
  // held, lasts until the next read.
  const Tally* read(size_t count, Stream stream) const;

 private:
  class InContext;
  class MayWait;
  class StreamLauncher;

  Driver driver_;
  int device_ = 0;
  Driver::Handle context_ = nullptr;
  Driver::Handle small_kernel_ = nullptr;
  Driver::Handle large_kernel_ = nullptr;
  // Not from torch's allocator, which could place them in a graph's private pool.
  Driver::DevicePointer slots_ = 0;
  void* host_copy_ = nullptr;
};

}  // namespace anomaly::scan
