// The kernel in the simulator, driven by the real batcher, against the CPU scan.

#include <algorithm>
#include <set>

#include "samples.h"
#include "scan/batcher.h"
#include "scan/cpu.h"
#include "simulator.h"

namespace anomaly::scan {
namespace {

struct SimulatedLauncher final : Launcher {
  void launch(const SmallBatch& batch, unsigned blocks) override {
    ++small_launches;
    run(batch, blocks);
  }
  void launch(const LargeBatch& batch, unsigned blocks) override {
    ++large_launches;
    run(batch, blocks);
  }

  template <class AnyBatch>
  void run(const AnyBatch& batch, unsigned blocks) {
    for (int i = 0; i < batch.size; ++i) walks.emplace(batch.jobs[i].format, batch.jobs[i].walk);
    const auto kernel = [&batch] { simulator::scan_kernel(batch); };
    for (unsigned block = blocks; block-- > 0;) {
      if (!only || only(batch.jobs[0], block)) simulator::run_block(block, kBlockThreads, kernel);
    }
  }

  std::vector<Tally> scan(const std::vector<View>& views) {
    std::vector<Tally> slots(views.size());
    Batcher batcher(*this, slots.data());
    for (const View& view : views) batcher.add(view);
    batcher.flush();
    return slots;
  }

  void expect_right(const std::vector<Sample>& samples) {
    std::vector<View> views;
    for (const Sample& sample : samples) views.push_back(sample.view());
    const std::vector<Tally> slots = scan(views);
    for (size_t i = 0; i < views.size(); ++i) {
      EXPECT_TALLY(slots[i], scan_cpu(views[i], nullptr), views[i]);
    }
  }

  std::function<bool(const Job&, unsigned block)> only;  // if set, the other blocks are left out
  int small_launches = 0, large_launches = 0;
  std::set<std::pair<Format, Walk>> walks;
};

TEST(any_views_in_batches_of_any_size) {
  Random random(1);
  SimulatedLauncher launcher;
  for (int round = 0; round < 60; ++round) {
    std::vector<Sample> samples;
    for (int left = between(random, 1, round % 4 ? 5 : 90); left > 0; --left) {
      samples.push_back(Sample::any(random, 6000));
    }
    launcher.expect_right(samples);
  }
  EXPECT(launcher.small_launches > 0 && launcher.large_launches > 0);
  EXPECT(launcher.walks.size() == 3 * std::size(kFormats), "only ", launcher.walks.size());
}

TEST(the_first_and_last_values_at_every_misalignment) {
  for (const Format format :
       {Format::Float8E5M2, Format::BFloat16, Format::Float32, Format::Float64}) {
    const FormatFacts& facts = facts_of(format);
    const int per_pack = kPackBytes / facts.bytes;
    std::vector<Sample> samples;
    for (int offset = 0; offset < kPackBytes; offset += facts.bytes) {
      for (const int count : {1, per_pack - 1, per_pack, per_pack + 1, 3 * per_pack}) {
        Sample sample(format, {{count}, {1}}, offset);
        samples.push_back(sample.set(0, facts.inf).set(count - 1, facts.inf | facts.sign()));
      }
    }
    SimulatedLauncher().expect_right(samples);
  }
}

TEST(sizes_around_the_end_of_a_block) {
  Random random(2);
  for (const FormatFacts& facts : kFormats) {
    const int64_t per_block = kBlockThreads * kLoadsInFlight * kPackBytes / facts.bytes;
    std::vector<Sample> samples;
    for (const int64_t count : {per_block - 1, per_block, per_block + 17, 3 * per_block + 5}) {
      Sample sample(facts.format, {{count}, {1}}, between(random, 0, 1) * facts.bytes);
      samples.push_back(sample.fill(random).set(0, facts.nan).set(count - 1, facts.nan));
    }
    SimulatedLauncher().expect_right(samples);
  }
}

TEST(one_launch_takes_as_many_tensors_as_fit) {
  const Sample dense(Format::Float32, {{5}, {1}});
  SimulatedLauncher launcher;
  launcher.expect_right(std::vector(SmallBatch::kJobs, dense));
  EXPECT(launcher.small_launches == 1 && launcher.large_launches == 0);
  launcher.expect_right(std::vector(LargeBatch::kJobs, dense));
  EXPECT(launcher.small_launches == 1 && launcher.large_launches == 1);
  launcher.expect_right(std::vector(LargeBatch::kJobs + 1, dense));
  EXPECT(launcher.small_launches == 2 && launcher.large_launches == 2);
}

TEST(many_dimensions_fill_a_batch_early) {
  Random random(3);
  Shape shape;
  for (int64_t stride = 2; shape.sizes.size() < 9; stride *= 3) {
    shape.sizes.push_back(2);
    shape.strides.push_back(stride);
  }
  std::vector<Sample> samples;
  for (int i = 0; i < 8; ++i) samples.push_back(Sample(Format::Float16, shape).fill(random));
  SimulatedLauncher launcher;
  launcher.expect_right(samples);
  EXPECT(launcher.small_launches == 0 && launcher.large_launches == 2);
}

// Simulating 2^36 values would take hours, so only the blocks that should meet a planted one run.
// `offset_of` gives the place in memory of the view's nth value.
void expect_found_far_out(const Shape& shape, Walk walk, int64_t (*offset_of)(int64_t)) {
  const FormatFacts& facts = facts_of(Format::Float8E5M2);
  const int64_t per_unit = walk == Walk::StridedValues ? 1 : kPackBytes;
  int64_t count = 1;
  for (const int64_t size : shape.sizes) count *= size;
  const std::pair<int64_t, uint64_t> planted[] = {{0, facts.nan},
                                                  {(int64_t{1} << 31) + 1, facts.inf},
                                                  {(int64_t{1} << 32) + 2, 0x40 /* 2.0 */},
                                                  {(per_unit << 32) + 3, facts.inf | facts.sign()},
                                                  {count - 1, facts.nan}};
  const auto memory = untouched_memory(offset_of(count - 1) + 1);
  for (const auto& [index, bits] : planted) memory.get()[offset_of(index)] = bits;

  SimulatedLauncher launcher;
  launcher.only = [&](const Job& job, unsigned block) {
    EXPECT(job.walk == walk);
    return std::ranges::any_of(planted, [&](const auto& value) {
      return uint64_t(value.first / per_unit / job.units_per_block) == block;
    });
  };
  const int dims = shape.sizes.size();
  const View view{memory.get(), facts.format,       false,
                  dims,         shape.sizes.data(), shape.strides.data()};
  EXPECT_TALLY(launcher.scan({view})[0], (Tally{2, 1, 1, 2}), view);
}

// Each has several blocks that begin past unit 2^32.
TEST(past_32_bit_indices_in_every_walk) {
  expect_found_far_out({{(int64_t{65} << 30) + 1001}, {1}}, Walk::Dense,
                       [](int64_t n) { return n; });
  expect_found_far_out({{65 << 10, 1 << 20}, {(1 << 20) + 16, 1}}, Walk::StridedPacks,
                       [](int64_t n) { return n + (n >> 20) * 16; });
  constexpr int64_t kRow = (int64_t{1} << 31) + 5;
  expect_found_far_out({{3, kRow}, {3 * kRow + 1, 3}}, Walk::StridedValues,
                       [](int64_t n) { return 3 * n + n / kRow; });
}

TEST(broadcast_counts_pass_32_bits) {
  const FormatFacts& facts = facts_of(Format::Float32);
  const Sample sample = Sample(facts.format, {{3}, {1}}).set(1, facts.nan);
  const int64_t sizes[] = {int64_t{1} << 40, 3}, strides[] = {0, 1};
  const View view{sample.view().data, facts.format, false, 2, sizes, strides};
  EXPECT_TALLY(SimulatedLauncher().scan({view})[0], (Tally{1ull << 40, 0, 0, 0}), view);
}

}  // namespace
}  // namespace anomaly::scan
