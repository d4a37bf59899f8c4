#include "scan/batcher.h"

#include <algorithm>

#include "scan/layout.h"

namespace anomaly::scan {
namespace {

static_assert(Layout::kMaxDims <= LargeBatch::kDims, "any view must fit an empty batch");

// Enough to fill the largest device a few times over, and few enough not to queue at the slot.
constexpr uint64_t kMaxBlocksPerJob = 4096;
constexpr uint64_t kUnitsPerRound = kBlockThreads * kLoadsInFlight;

uint64_t divide_up(uint64_t a, uint64_t b) {
  return (a + b - 1) / b;
}

uint64_t bytes_to_next_pack(const char* data) {
  return -reinterpret_cast<uintptr_t>(data) % kPackBytes;
}

void plan_dense(const Layout& layout, int width, Job& job) {
  const int per_pack = kPackBytes / width;
  job.walk = Walk::Dense;
  job.head = std::min<uint64_t>(layout.count, bytes_to_next_pack(job.data) / width);
  job.units = (layout.count - job.head) / per_pack;
  job.tail = (layout.count - job.head) % per_pack;
  job.data += job.head * width;
}

bool rows_are_whole_packs(const Layout& layout, int width, const char* data) {
  const auto whole = [width](int64_t values) { return values * width % kPackBytes == 0; };
  return layout.strides[0] == 1 && bytes_to_next_pack(data) == 0 && whole(layout.sizes[0]) &&
         std::all_of(layout.strides + 1, layout.strides + layout.dims, whole);
}

void plan_strided(const Layout& layout, int width, Job& job, Dim* dims) {
  job.walk = Walk::StridedValues;
  job.units = layout.count;
  job.dims = layout.dims;
  for (int dim = 0; dim < layout.dims; ++dim) {
    dims[dim] = {uint64_t(layout.sizes[dim]), uint64_t(layout.strides[dim] * width)};
  }
  if (rows_are_whole_packs(layout, width, job.data)) {
    job.walk = Walk::StridedPacks;
    job.units /= kPackBytes / width;
    dims[0] = {dims[0].size * width / kPackBytes, kPackBytes};
  }
}

}  // namespace

Batcher::Batcher(Launcher& launcher, Tally* slots) : launcher_(launcher) {
  batch_.slots = slots;
  batch_.size = 0;
}

void Batcher::add(const View& view) {
  const Layout layout(view);
  const int dims = layout.dense() ? 0 : layout.dims;
  if (batch_.size == LargeBatch::kJobs || dims_ + dims > LargeBatch::kDims) flush();

  Job& job = batch_.jobs[batch_.size++] = {};
  job.data = static_cast<const char*>(view.data);
  job.format = view.format;
  job.repeats = layout.repeats;
  job.first_block = blocks_;
  job.first_dim = dims_;
  if (layout.dense()) {
    plan_dense(layout, width_of(view.format), job);
  } else {
    plan_strided(layout, width_of(view.format), job, batch_.dims + dims_);
  }

  const uint64_t units = std::max<uint64_t>(job.units, 1);  // a head or tail needs a block too
  job.units_per_block = divide_up(units, kMaxBlocksPerJob * kUnitsPerRound) * kUnitsPerRound;
  blocks_ += divide_up(units, job.units_per_block);
  dims_ += dims;
}

void Batcher::flush() {
  if (batch_.size == 0) return;
  if (batch_.size <= SmallBatch::kJobs && dims_ <= SmallBatch::kDims) {
    SmallBatch small{batch_.slots, batch_.size, {}, {}};
    std::copy_n(batch_.jobs, batch_.size, small.jobs);
    std::copy_n(batch_.dims, dims_, small.dims);
    launcher_.launch(small, blocks_);
  } else {
    launcher_.launch(batch_, blocks_);
  }
  batch_.slots += batch_.size;
  batch_.size = dims_ = blocks_ = 0;
}

}  // namespace anomaly::scan
