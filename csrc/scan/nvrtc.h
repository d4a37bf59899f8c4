// Compiles the kernel with NVRTC, which needs no GPU. Failures throw std::runtime_error.
#pragma once

#include <string>

namespace anomaly::scan {

struct KernelSource {
  std::string kernel;  // the text of kernel.cu
  std::string bits;    // the text of bits.h
};

struct KernelImage {
  std::string code;  // for cuModuleLoadData
  bool is_ptx;
  std::string log;  // for machine code, it holds the assembler's count of registers and spills
};

// `arch` is the compute capability, such as 90. The image is machine code if this NVRTC knows the
// architecture. If not, it is PTX for the nearest older one, which the driver can translate.
KernelImage compile_kernel(const std::string& nvrtc_path, const KernelSource& source, int arch);

}  // namespace anomaly::scan
