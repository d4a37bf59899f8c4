#include "scan/nvrtc.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <vector>

#include "scan/library.h"

namespace anomaly::scan {
namespace {

// The part of nvrtc.h that is needed.
struct Nvrtc {
  using Program = void*;
  using Strings = const char* const*;

  static const char* describe(const Library& library, int status) {
    return reinterpret_cast<const char* (*)(int)>(library.find("nvrtcGetErrorString"))(status);
  }

  Library library;
  Function<int*> count_archs{library, "nvrtcGetNumSupportedArchs", describe};
  Function<int*> get_archs{library, "nvrtcGetSupportedArchs", describe};
  Function<Program*, const char*, const char*, int, Strings, Strings> create{
      library, "nvrtcCreateProgram", describe};
  Function<Program*> destroy{library, "nvrtcDestroyProgram", describe};
  Function<Program, int, Strings> compile{library, "nvrtcCompileProgram", describe};

  // NVRTC hands over each of its outputs by a pair of functions, nvrtcGetXSize and nvrtcGetX.
  std::string output(Program program, const std::string& name) const {
    const std::string get = "nvrtcGet" + name, get_size = get + "Size";
    size_t size = 0;
    Function<Program, size_t*>(library, get_size.c_str(), describe)(program, &size);
    std::string bytes(size, '\0');
    Function<Program, char*>(library, get.c_str(), describe)(program, bytes.data());
    return bytes;
  }

  int newest_arch_up_to(int limit) const {
    int count = 0;
    count_archs(&count);
    std::vector<int> archs(count);
    get_archs(archs.data());  // in ascending order
    const auto newer = std::upper_bound(archs.begin(), archs.end(), limit);
    if (newer == archs.begin()) {
      throw std::runtime_error("this NVRTC no longer supports sm_" + std::to_string(limit));
    }
    return *std::prev(newer);
  }
};

}  // namespace

KernelImage compile_kernel(const std::string& nvrtc_path, const KernelSource& source, int arch) {
  const Nvrtc nvrtc{Library(nvrtc_path)};
  const int target = nvrtc.newest_arch_up_to(arch);
  const bool is_ptx = target != arch;

  const char* const header = source.bits.c_str();
  const char* const header_name = "scan/bits.h";
  Nvrtc::Program program = nullptr;
  nvrtc.create(&program, source.kernel.c_str(), "kernel.cu", 1, &header, &header_name);
  const auto destroy = [&nvrtc](Nvrtc::Program* done) { nvrtc.destroy.status(done); };
  const std::unique_ptr<Nvrtc::Program, decltype(destroy)> owner(&program, destroy);

  const std::string arch_option =
      (is_ptx ? "--gpu-architecture=compute_" : "--gpu-architecture=sm_") + std::to_string(target);
  const char* const options[] = {arch_option.c_str(), "--std=c++17",
                                 "--device-as-default-execution-space", "--ptxas-options=-v"};
  const int status = nvrtc.compile.status(program, std::size(options), options);
  const std::string log = nvrtc.output(program, "ProgramLog").c_str();  // less its terminator
  if (status != 0) {
    throw std::runtime_error(std::string("NVRTC could not compile the kernel: ") +
                             Nvrtc::describe(nvrtc.library, status) + "\n" + log);
  }
  return {nvrtc.output(program, is_ptx ? "PTX" : "CUBIN"), is_ptx, log};
}

}  // namespace anomaly::scan
