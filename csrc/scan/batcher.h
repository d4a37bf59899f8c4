// Packs views into as few launches of the kernel as will hold them. It allocates nothing.
#pragma once

#include "scan/scan.h"

namespace anomaly::scan {

class Launcher {
 public:
  // Runs the kernel in `blocks` blocks of kBlockThreads. The batch does not outlive the call.
  virtual void launch(const SmallBatch& batch, unsigned blocks) = 0;
  virtual void launch(const LargeBatch& batch, unsigned blocks) = 0;

 protected:
  ~Launcher() = default;
};

class Batcher {
 public:
  // The views' tallies go to consecutive `slots`, which are on the device and hold zeros.
  Batcher(Launcher& launcher, Tally* slots);

  // Launches what came before if the batch is full. Each value must be aligned to its own width.
  void add(const View& view);

  // Launches the rest.
  void flush();

 private:
  Launcher& launcher_;
  LargeBatch batch_;
  int dims_ = 0;
  unsigned blocks_ = 0;
};

}  // namespace anomaly::scan
