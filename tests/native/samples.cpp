#include "samples.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace anomaly::scan {
namespace {

int64_t elements_spanned(const Shape& shape) {
  int64_t last = 0;
  for (size_t dim = 0; dim < shape.sizes.size(); ++dim) {
    if (shape.sizes[dim] == 0) return 0;
    last += (shape.sizes[dim] - 1) * shape.strides[dim];
  }
  return last + 1;
}

Shape any_shape(Random& random, int64_t rough_limit) {
  const int dims = between(random, 0, 5);
  // Only rows of whole packs are read as packs, and chance alone would hardly ever make them.
  const int64_t grain = between(random, 0, 3) == 0 ? 16 : 1;
  Shape shape;
  int64_t stride = 1;
  for (int dim = 0; dim < dims; ++dim) {
    const int64_t limit = std::pow(rough_limit / grain, 1.0 / dims) + 1;
    const int64_t size = between(random, 1, limit) * (dim == 0 ? grain : 1);
    const int64_t twist = between(random, 0, 9);
    if (twist == 0) stride *= between(random, 2, 3);
    if (twist <= 2 && dim > 0) stride += between(random, 1, 3) * grain;
    const int64_t own_stride = twist == 3 ? 0 : twist == 4 ? between(random, 1, stride) : stride;
    const int64_t place = between(random, 0, dim);
    shape.sizes.insert(shape.sizes.begin() + place, size);
    shape.strides.insert(shape.strides.begin() + place, own_stride);
    stride *= size;
  }
  return shape;
}

uint64_t any_bits(Random& random, const FormatFacts& facts) {
  return random() >> (64 - 8 * facts.bytes);
}

uint64_t finite_bits(Random& random, const FormatFacts& facts, int clear_top_bits) {
  for (;;) {
    const uint64_t bits = any_bits(random, facts) >> clear_top_bits | (random() & facts.sign());
    if (std::isfinite(facts.value(bits))) return bits;
  }
}

// NaN, Inf, their neighbours or the ends of the range, with either sign.
uint64_t edge_bits(Random& random, const FormatFacts& facts) {
  const uint64_t top = facts.inf ? facts.inf : facts.nan;
  const uint64_t edges[] = {facts.nan, top, top, top - 1, top + 1, facts.sign() - 1, 0, 1};
  return (edges[random() % std::size(edges)] & (2 * facts.sign() - 1)) ^ (random() & facts.sign());
}

}  // namespace

Sample::Sample(Format format, Shape shape, int offset, bool complex)
    : format_(format), complex_(complex), shape_(std::move(shape)) {
  const FormatFacts& facts = facts_of(format);
  const int64_t values = elements_spanned(shape_) * (complex ? 2 : 1);
  void* memory = nullptr;
  EXPECT(posix_memalign(&memory, 64, offset + values * facts.bytes) == 0);
  memory_.reset(memory, std::free);
  data_ = static_cast<char*>(memory) + offset;
  for (int64_t index = -offset / facts.bytes; index < values; ++index) set(index, facts.nan);
  for_each_value(view(), [&](int64_t at) { set(at / facts.bytes, 0); });
}

Sample Sample::any(Random& random, int64_t rough_limit) {
  const FormatFacts& facts = kFormats[random() % std::size(kFormats)];
  const bool complex = facts.bytes > 1 && between(random, 0, 4) == 0;
  const int offset = between(random, 0, 1) * between(random, 1, 17) * facts.bytes;
  return Sample(facts.format, any_shape(random, rough_limit), offset, complex).fill(random);
}

Sample& Sample::fill(Random& random) {
  const FormatFacts& facts = facts_of(format_);
  const int clear_top_bits = between(random, 1, 8 * facts.bytes - 1);
  const uint64_t constant = edge_bits(random, facts);
  const uint64_t rarity = uint64_t{1} << between(random, 1, 12);
  const std::function<uint64_t()> mixes[] = {
      [&] { return constant; },
      [&] { return any_bits(random, facts); },
      [&] { return finite_bits(random, facts, 1); },
      [&] { return finite_bits(random, facts, clear_top_bits); },
      [&] { return random() % rarity ? 0 : edge_bits(random, facts); },
      [&] { return random() % rarity ? finite_bits(random, facts, 2) : edge_bits(random, facts); },
  };
  const auto& next = mixes[random() % std::size(mixes)];
  for_each_value(view(), [&](int64_t at) { set(at / facts.bytes, next()); });
  return *this;
}

Sample& Sample::set(int64_t index, uint64_t bits) {
  const int bytes = facts_of(format_).bytes;
  std::memcpy(data_ + index * bytes, &bits, bytes);
  return *this;
}

View Sample::view() const {
  const int dims = shape_.sizes.size();
  return {data_, format_, complex_, dims, shape_.sizes.data(), shape_.strides.data()};
}

std::shared_ptr<char> untouched_memory(uint64_t bytes) {
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  EXPECT(memory != MAP_FAILED, "no address space for ", bytes, " bytes");
  return {static_cast<char*>(memory), [bytes](char* mapped) { munmap(mapped, bytes); }};
}

}  // namespace anomaly::scan
