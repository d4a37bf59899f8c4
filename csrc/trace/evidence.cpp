#include "trace/evidence.h"

#include "scan/cpu.h"

namespace anomaly::trace {
namespace {

constexpr int64_t kMaxKeptValues = 512;

// Of a complex number, the part that is not finite, or else the larger.
double load(const at::Tensor& tensor, int64_t offset) {
  const char* at = static_cast<const char*>(tensor.const_data_ptr()) + offset * tensor.itemsize();
  if (auto format = device::format_of(tensor.scalar_type())) {
    double real = scan::decode(at, *format);
    if (!tensor.is_complex()) return real;
    double imaginary = scan::decode(at + tensor.itemsize() / 2, *format);
    return std::isnan(real) || std::abs(real) >= std::abs(imaginary) ? real : imaginary;
  }
  switch (tensor.scalar_type()) {
    case at::kLong:
      return static_cast<double>(*reinterpret_cast<const int64_t*>(at));
    case at::kInt:
      return *reinterpret_cast<const int32_t*>(at);
    case at::kShort:
      return *reinterpret_cast<const int16_t*>(at);
    case at::kChar:
      return *reinterpret_cast<const int8_t*>(at);
    default:
      return *reinterpret_cast<const uint8_t*>(at);
  }
}

bool is_loadable(const at::Tensor& tensor) {
  at::ScalarType type = tensor.scalar_type();
  return device::format_of(type) || type == at::kBool || type == at::kByte || type == at::kChar ||
         type == at::kShort || type == at::kInt || type == at::kLong;
}

// The first index, in row-major order, at which `accept(index, value)` holds.
template <typename Accept>
std::optional<Index> find_element(const at::Tensor& tensor, Accept accept) {
  at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  Index index(sizes.size(), 0);
  int64_t offset = 0;
  for (int64_t left = tensor.numel(); left > 0; --left) {
    if (accept(index, load(tensor, offset))) return index;
    for (auto dim = static_cast<int64_t>(sizes.size()) - 1; dim >= 0; --dim) {
      offset += strides[dim];
      if (++index[dim] < sizes[dim]) break;
      offset -= strides[dim] * std::exchange(index[dim], 0);
    }
  }
  return std::nullopt;
}

// Halves the outer dimensions with the fast scan, so that few elements are read one by one.
std::optional<Index> bisect_for(const at::Tensor& tensor, Kinds kinds, bool from_the_end) {
  if (tensor.numel() == 0) return std::nullopt;
  scan::View view = device::view_of(tensor);
  at::DimVector sizes(tensor.sizes());
  view.sizes = sizes.data();
  auto holds_kind = [&] { return kinds_of(scan::scan_cpu(view, nullptr)) & kinds; };
  Index index(sizes.size(), 0);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    while (sizes[dim] > 1) {
      const int64_t whole = sizes[dim], half = whole / 2, start = index[dim];
      const char* data = static_cast<const char*>(view.data);
      auto select = [&](bool upper) {
        view.data = data + upper * half * view.strides[dim] * tensor.itemsize();
        index[dim] = start + upper * half;
        sizes[dim] = upper ? whole - half : half;
      };
      select(from_the_end);
      if (!holds_kind()) select(!from_the_end);
    }
  }
  return holds_kind() ? std::optional(index) : std::nullopt;
}

void examine_operand(Evidence& operand, const at::Tensor& tensor, const Origin& origin) {
  if (!is_loadable(tensor)) return;
  if (is_scannable(tensor)) {
    scan::Tally tally = device::scan_now(tensor);
    operand.kinds = kinds_of(tally);
    operand.largest = tally.largest;
    operand.tally = tally;
    if (operand.kinds) {
      operand.index = first_of_kind(tensor, operand.kinds);
      operand.last_index = last_of_kind(tensor, operand.kinds);
    }
  }
  if (origin.index) operand.value = element_at(tensor, origin.output.sizes, *origin.index);
  if (tensor.numel() <= kMaxKeptValues) {
    find_element(tensor, [&](const Index&, double value) {
      operand.values.push_back(value);
      return false;
    });
  }
}

}  // namespace

std::optional<Index> first_of_kind(const at::Tensor& tensor, Kinds kinds) {
  return bisect_for(tensor, kinds, /*from_the_end=*/false);
}

std::optional<Index> last_of_kind(const at::Tensor& tensor, Kinds kinds) {
  return bisect_for(tensor, kinds, /*from_the_end=*/true);
}

std::optional<double> element_at(const at::Tensor& tensor, at::IntArrayRef sizes,
                                 const Index& index) {
  auto skipped = static_cast<int64_t>(sizes.size()) - tensor.dim();
  if (skipped < 0 || tensor.numel() == 0 || !is_loadable(tensor)) return std::nullopt;
  int64_t offset = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) == 1) continue;
    if (tensor.size(dim) != sizes[skipped + dim]) return std::nullopt;
    offset += index[skipped + dim] * tensor.stride(dim);
  }
  return load(tensor, offset);
}

std::optional<Index> first_new_nan(const at::Tensor& output, at::ArrayRef<at::Tensor> inputs) {
  return find_element(output, [&](const Index& index, double value) {
    return std::isnan(value) && std::all_of(inputs.begin(), inputs.end(), [&](const auto& input) {
             std::optional<double> element = element_at(input, output.sizes(), index);
             return element && !std::isnan(*element);
           });
  });
}

void examine(Origin& origin, const Memory& memory) {
  if (std::exchange(origin.examined, true)) return;
  if (at::Tensor output = memory.recall(origin.output); output.defined()) {
    if (!origin.index) origin.index = first_of_kind(output, bit(origin.kind));
    origin.last_index = last_of_kind(output, kinds_of(origin.tally));
    if (origin.index && !origin.counted) {
      origin.tally = device::scan_now(output);
      origin.counted = true;
    }
  }
  for (Evidence& operand : origin.operands) {
    if (!operand.sample) continue;
    at::Tensor tensor = memory.recall(*operand.sample);
    if (tensor.defined()) examine_operand(operand, tensor, origin);
  }
}

}  // namespace anomaly::trace
