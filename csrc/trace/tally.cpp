#include "trace/tally.h"

#include <unordered_map>

#include "trace/arguments.h"
#include "trace/ledger.h"

namespace anomaly::trace {
namespace {

using TallySlots = Shared<std::unordered_map<c10::Device, device::Slots>>;

void accumulate(scan::Tally& total, const scan::Tally& part) {
  total.nan += part.nan;
  total.positive_inf += part.positive_inf;
  total.negative_inf += part.negative_inf;
  total.largest = std::max(total.largest, part.largest);
}

struct Share {
  std::vector<at::Tensor> plains;
  std::vector<size_t> owners;
};

void tally_share(device::Slots& slots, const Share& share, std::vector<scan::Tally>& tallies) {
  if (slots.capturing()) return count_unchecked("CUDA graph capture");
  for (size_t done = 0; done < share.plains.size();) {
    size_t count = std::min(share.plains.size() - done, slots.room());
    slots.scan(at::TensorList(share.plains).slice(done, count), /*measure=*/true);
    for (const device::Reading& reading : slots.read()) {
      accumulate(tallies[share.owners[done++]], reading.tally);
    }
  }
}

}  // namespace

std::vector<scan::Tally> tally(c10::ArrayRef<at::Tensor> tensors) {
  Busy busy;
  std::vector<scan::Tally> tallies(tensors.size());
  std::unordered_map<c10::Device, Share> shares;
  for (size_t i = 0; i < tensors.size(); ++i) {
    for_each_scannable(tensors[i], [&](const at::Tensor& plain) {
      if (!is_deferred(plain)) return accumulate(tallies[i], device::scan_now(plain));
      Share& share = shares[plain.device()];
      share.plains.push_back(plain);
      share.owners.push_back(i);
    });
  }
  for (const auto& [where, share] : shares) {
    auto slots = TallySlots::lock();
    tally_share(slots->try_emplace(where, where).first->second, share, tallies);
  }
  return tallies;
}

}  // namespace anomaly::trace
