#include "scan/gpu.h"

#include <map>
#include <mutex>

namespace anomaly::scan {
namespace {

// A compile takes seconds, and a machine's devices are mostly alike.
std::string code_for(const std::string& nvrtc_path, const KernelSource& source, int arch) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, std::string> compiled;
  const std::lock_guard lock(mutex);
  std::string& code = compiled[{arch, source.kernel}];
  if (code.empty()) code = compile_kernel(nvrtc_path, source, arch).code;
  return code;
}

}  // namespace

// Makes the device's primary context, which is the one torch uses, current for a scope. A thread
// has none until it first calls the CUDA runtime, and an op's device need not be the current one.
class Gpu::InContext {
 public:
  explicit InContext(const Gpu& gpu) : driver_(gpu.driver_) {
    Driver::Handle current = nullptr;
    driver_.get_context(&current);
    pushed_ = current != gpu.context_;
    if (pushed_) driver_.push_context(gpu.context_);
  }
  InContext(const InContext&) = delete;

  ~InContext() {
    Driver::Handle popped = nullptr;
    if (pushed_) driver_.pop_context.status(&popped);
  }

 private:
  const Driver& driver_;
  bool pushed_;
};

// By default, a capture on any stream of any device is ruined by a wait or an allocation anywhere
// in the process. Ours have no bearing on it, so this thread says so for a scope.
class Gpu::MayWait {
 public:
  explicit MayWait(const Gpu& gpu) : in_context_(gpu), driver_(gpu.driver_) {
    driver_.exchange_capture_mode(&mode_);
  }
  ~MayWait() { driver_.exchange_capture_mode.status(&mode_); }

 private:
  InContext in_context_;
  const Driver& driver_;
  int mode_ = Driver::kRelaxedCapture;
};

class Gpu::StreamLauncher final : public Launcher {
 public:
  StreamLauncher(const Gpu& gpu, Stream stream) : gpu_(gpu), stream_(stream) {}

  void launch(const SmallBatch& batch, unsigned blocks) override {
    run(gpu_.small_kernel_, &batch, blocks);
  }
  void launch(const LargeBatch& batch, unsigned blocks) override {
    run(gpu_.large_kernel_, &batch, blocks);
  }

 private:
  void run(Driver::Handle kernel, const void* batch, unsigned blocks) const {
    void* parameters[] = {const_cast<void*>(batch)};  // the driver copies it before returning
    gpu_.driver_.launch(kernel, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream_, parameters, nullptr);
  }

  const Gpu& gpu_;
  Stream stream_;
};

Gpu::Gpu(int ordinal) {
  driver_.init(0);
  driver_.get_device(&device_, ordinal);
  driver_.retain_primary_context(&context_, device_);
}

bool Gpu::capturing(Stream stream) const {
  const InContext in_context(*this);
  int capture = Driver::kNotCapturing;
  const int status = driver_.is_capturing.status(stream, &capture);
  if (status == Driver::kWouldJoinCapture) return true;
  driver_.is_capturing.check(status);
  return capture != Driver::kNotCapturing;
}

void Gpu::load(const std::string& nvrtc_path, const KernelSource& source, size_t capacity,
               Stream stream) {
  int major = 0, minor = 0;
  driver_.get_attribute(&major, Driver::kCapabilityMajor, device_);
  driver_.get_attribute(&minor, Driver::kCapabilityMinor, device_);
  const std::string code = code_for(nvrtc_path, source, 10 * major + minor);

  const MayWait may_wait(*this);
  Driver::Handle module = nullptr;
  driver_.load_module(&module, code.c_str());
  driver_.get_function(&small_kernel_, module, "anomaly_scan_small");
  driver_.get_function(&large_kernel_, module, "anomaly_scan_large");

  const size_t bytes = capacity * sizeof(Tally);
  driver_.allocate(&slots_, bytes);
  driver_.allocate_pinned(&host_copy_, bytes);
  driver_.fill(slots_, 0, bytes, stream);
  driver_.synchronize(stream);
}

void Gpu::scan(const View* views, size_t count, size_t first_slot, Stream stream) const {
  const InContext in_context(*this);
  StreamLauncher launcher(*this, stream);
  Batcher batcher(launcher, reinterpret_cast<Tally*>(slots_) + first_slot);
  for (size_t i = 0; i < count; ++i) batcher.add(views[i]);
  batcher.flush();
}

const Tally* Gpu::read(size_t count, Stream stream) const {
  const MayWait may_wait(*this);
  const size_t bytes = count * sizeof(Tally);
  driver_.copy_to_host(host_copy_, slots_, bytes, stream);
  driver_.fill(slots_, 0, bytes, stream);  // before the wait, so any stream may use them after it
  driver_.synchronize(stream);
  return static_cast<const Tally*>(host_copy_);
}

}  // namespace anomaly::scan
