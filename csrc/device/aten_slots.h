// Slots filled by torch's own ops, for any device. See Slots for what scan() and read() promise.
#pragma once

#include "device/slots.h"

namespace anomaly::device {

class AtenSlots {
 public:
  // Allocates, and waits for the current stream.
  AtenSlots(c10::Device device, size_t capacity);

  // Throws unless the device's ops find planted values. The slots must be empty, and stay so.
  void check();

  size_t size() const { return filled_.size(); }
  void scan(c10::ArrayRef<at::Tensor> tensors, bool measure);

  // Waits for the current stream alone, and appends to `readings`.
  void read(std::vector<Reading>& readings);

 private:
  struct Filled {
    scan::Format format;  // of the slot's cells
    bool measured;
  };

  Filled fill(size_t slot, const at::Tensor& tensor, bool measure);

  at::Tensor bytes_;
  std::vector<Filled> filled_;
};

}  // namespace anomaly::device
