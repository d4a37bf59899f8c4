#include "device/slots.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <set>

#include "device/aten_slots.h"
#include "device/kernel_slots.h"

namespace anomaly::device {
namespace {

constexpr size_t kSlotCapacity = 16384;

std::atomic<uint64_t> read_count{0};

// Shared by all Slots, which their callers may lock apart. The mutex is never held over a call to
// the Config's functions, since those take the GIL. Never destroyed: Python ends first.
struct Common {
  std::function<Config()> load;
  std::mutex mutex;
  std::optional<Config> loaded;
  std::set<std::string> warnings;
}& common = *new Common;

const Config& config() {
  std::unique_lock lock(common.mutex);
  if (common.loaded) return *common.loaded;
  lock.unlock();
  Config fresh = common.load ? common.load() : Config{};
  lock.lock();
  if (!common.loaded) common.loaded = std::move(fresh);
  return *common.loaded;
}

void warn_once(const std::string& text) {
  std::unique_lock lock(common.mutex);
  const bool is_new = common.warnings.insert(text).second;
  lock.unlock();
  if (is_new && config().warn) config().warn(text);
}

// `stream` is the current one. Older releases of torch can say this only in Python.
template <class Stream>
bool torch_is_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    const c10::StreamGuard on_its_device(stream);
    return stream.device().is_cuda() && config().is_capturing && config().is_capturing();
  }
}

}  // namespace

// Chooses between the kernel and ATen, and orders the streams. The kernel is given up for good at
// its first failure, so the slots it has filled always come before ATen's.
class Slots::State {
 public:
  explicit State(c10::Device device) : device_(device) {}

  bool capturing() {
    if (!device_.is_cuda() && !device_.is_xpu()) return false;
    if (current_stream_is_capturing()) return true;
    // A read waits for these too, and that would draw the current stream into their capture.
    const c10::Stream current = current_stream();
    return std::any_of(streams_.begin(), streams_.end(), [&](const c10::Stream& stream) {
      if (stream == current) return false;
      const c10::StreamGuard on_stream(stream);
      return current_stream_is_capturing();
    });
  }

  size_t size() const { return kernel_size() + aten_size(); }

  void scan(c10::ArrayRef<at::Tensor> tensors, bool measure) {
    TORCH_CHECK(size() + tensors.size() <= kSlotCapacity, "anomaly: no room for more scans");
    note_current_stream();
    if (load_kernel() && try_kernel([&] { kernel_->scan(tensors); })) return;
    if (!aten_) load_aten();
    aten_->scan(tensors, measure);
  }

  std::vector<Reading> read() {
    std::vector<Reading> readings;
    if (size() == 0) return readings;
    readings.reserve(size());
    join_streams();
    ++read_count;
    if (kernel_size() > 0) kernel_->read(readings);
    if (aten_size() > 0) aten_->read(readings);
    return readings;
  }

  const char* method() {
    if (!capturing()) load_kernel();
    return stage_ == Stage::Aten ? "aten" : "cuda";
  }

 private:
  enum class Stage { New, DriverFound, KernelLoaded, Aten };

  size_t kernel_size() const { return kernel_ ? kernel_->size() : 0; }
  size_t aten_size() const { return aten_ ? aten_->size() : 0; }

  // Runs `step`, unless the kernel is out of use. False means that ATen must do the job.
  template <class Step>
  bool try_kernel(const Step& step) {
    if (stage_ == Stage::Aten) return false;
    try {
      if (stage_ == Stage::New) find_driver();
      if (stage_ == Stage::Aten) return false;
      step();
      return true;
    } catch (const std::exception& error) {
      if (stage_ != Stage::KernelLoaded) kernel_.reset();  // with the slots of its self-check
      stage_ = Stage::Aten;
      warn_once(
          c10::str("anomaly cannot use its CUDA kernel on ", device_,
                   ", so it checks with torch's own ops, which are slower and give no counts. "
                   "See docs/gpus.md. The reason: ",
                   error.what()));
      return false;
    }
  }

  void find_driver() {
    stage_ = Stage::Aten;
    if (!device_.is_cuda() || config().force_aten || config().nvrtc_path.empty()) return;
    kernel_.emplace(device_, config());
    stage_ = Stage::DriverFound;
  }

  bool load_kernel() {
    return try_kernel([this] {
      if (stage_ == Stage::KernelLoaded) return;
      kernel_->load(config(), kSlotCapacity);
      stage_ = Stage::KernelLoaded;
    });
  }

  void load_aten() {
    aten_.emplace(device_, kSlotCapacity);
    try {
      aten_->check();
    } catch (const std::exception& error) {
      warn_once(c10::str("anomaly may miss NaN and Inf on ", device_,
                         ", where its check failed a trial on planted values. Run on the CPU to be "
                         "sure. The reason: ",
                         error.what()));
    }
  }

  bool current_stream_is_capturing() {
    bool capturing = false;
    if (try_kernel([&] { capturing = kernel_->capturing(); })) return capturing;
    return torch_is_capturing(current_stream());
  }

  c10::Stream current_stream() const {
    return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  }

  void note_current_stream() {
    if (device_.is_cpu()) return;
    const c10::Stream stream = current_stream();
    if (std::count(streams_.begin(), streams_.end(), stream) == 0) streams_.push_back(stream);
  }

  // Has the current stream wait for the others on the device, so that the host waits only for it.
  void join_streams() {
    for (const c10::Stream& stream : streams_) {
      if (stream == current_stream()) continue;
      c10::Event scanned(device_.type());
      scanned.record(stream);
      scanned.block(current_stream());
    }
    streams_.clear();
  }

  c10::Device device_;
  Stage stage_ = Stage::New;
  std::optional<KernelSlots> kernel_;
  std::optional<AtenSlots> aten_;
  std::vector<c10::Stream> streams_;  // those with scans not yet read
};

void configure(std::function<Config()> load) {
  common.load = std::move(load);
  common.loaded.reset();
}

uint64_t host_reads() {
  return read_count;
}

Slots::Slots(c10::Device device) : state_(std::make_unique<State>(device)) {}
Slots::Slots(Slots&&) noexcept = default;
Slots::~Slots() = default;

bool Slots::capturing() {
  return state_->capturing();
}
size_t Slots::size() const {
  return state_->size();
}
size_t Slots::room() const {
  return kSlotCapacity - size();
}
void Slots::scan(c10::ArrayRef<at::Tensor> tensors, bool measure) {
  state_->scan(tensors, measure);
}
std::vector<Reading> Slots::read() {
  return state_->read();
}
const char* Slots::method() {
  return state_->method();
}

}  // namespace anomaly::device
