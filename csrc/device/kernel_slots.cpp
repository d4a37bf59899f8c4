#include "device/kernel_slots.h"

#include <c10/util/SmallVector.h>

#include "device/self_check.h"
#include "device/views.h"

namespace anomaly::device {

// Torch's stable C interface gives the raw stream, where its C++ one would need CUDA's headers.
KernelSlots::KernelSlots(c10::Device device, const Config& config)
    : device_(device),
      get_stream_(scan::Library(config.torch_cuda_path), "aoti_torch_get_current_cuda_stream",
                  [](const scan::Library&, int) { return "torch has logged the reason"; }),
      gpu_(device.index()) {}

void KernelSlots::load(const Config& config, size_t capacity) {
  gpu_.load(config.nvrtc_path, {config.kernel_source, config.bits_source}, capacity,
            current_stream());
  const auto dtypes = {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble, at::kFloat8_e5m2};
  self_check(device_, dtypes, [this](c10::ArrayRef<at::Tensor> tensors) {
    std::vector<Reading> readings;
    scan(tensors);
    read(readings);
    return readings;
  });
}

void KernelSlots::scan(c10::ArrayRef<at::Tensor> tensors) {
  c10::SmallVector<scan::View, 8> views;
  for (const at::Tensor& tensor : tensors) views.push_back(view_of(tensor));
  gpu_.scan(views.data(), views.size(), size_, current_stream());
  size_ += views.size();
}

void KernelSlots::read(std::vector<Reading>& readings) {
  const scan::Tally* const tallies = gpu_.read(size_, current_stream());
  for (size_t slot = 0; slot < size_; ++slot) readings.push_back({tallies[slot], /*counted=*/true});
  size_ = 0;
}

scan::Gpu::Stream KernelSlots::current_stream() const {
  scan::Gpu::Stream stream = nullptr;
  get_stream_(device_.index(), &stream);
  return stream;
}

}  // namespace anomaly::device
