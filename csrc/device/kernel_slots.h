// Slots filled by the CUDA kernel, on torch's current stream. See Slots for what scan() and read()
// promise. Failures throw.
#pragma once

#include "device/slots.h"
#include "scan/gpu.h"

namespace anomaly::device {

class KernelSlots {
 public:
  // Only finds the driver, so that capturing() can be asked before anything disturbs a capture.
  KernelSlots(c10::Device device, const Config& config);

  bool capturing() const { return gpu_.capturing(current_stream()); }

  // Compiles the kernel, and checks it against torch.
  void load(const Config& config, size_t capacity);

  size_t size() const { return size_; }
  void scan(c10::ArrayRef<at::Tensor> tensors);

  // Waits for the current stream alone, and appends to `readings`.
  void read(std::vector<Reading>& readings);

 private:
  scan::Gpu::Stream current_stream() const;

  c10::Device device_;
  scan::Function<int32_t, void**> get_stream_;
  scan::Gpu gpu_;
  size_t size_ = 0;
};

}  // namespace anomaly::device
