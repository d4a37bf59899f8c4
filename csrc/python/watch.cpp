#include "python/watch.h"

#include <cmath>
#include <cstring>
#include <vector>

#include "python/tensors.h"
#include "trace/plain.h"
#include "trace/tally.h"

namespace anomaly::python {
namespace {

using Arguments = c10::ArrayRef<PyObject*>;

// Borrowed from a list or a tuple.
Arguments items_of(PyObject* sequence) {
  if (!PyList_Check(sequence) && !PyTuple_Check(sequence)) throw py::type_error("expected a list");
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

// Null for anything else. Unlike THPVariable_Check, this never asks a metaclass.
const at::Tensor* tensor_in(PyObject* object) {
  auto* type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  return PyObject_TypeCheck(object, type) ? &THPVariable_Unpack(object) : nullptr;
}

template <typename Vector>
py::bytes bytes_of(const Vector& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(items[0])};
}

scan::Tally tally_of(double number) {
  return {std::isnan(number), number == INFINITY, number == -INFINITY, std::abs(number)};
}

// A place is a tuple that begins with a module's table of buffers and a key. Null if it is empty.
py::object held_in(PyObject* place) {
  Arguments fields = items_of(place);
  PyObject* held = PyObject_GetItem(fields.at(0), fields.at(1));
  if (!held) PyErr_Clear();
  return py::reinterpret_steal<py::object>(held);
}

py::tuple counts_at(size_t position, const scan::Tally& tally) {
  return py::make_tuple(position, tally.nan, tally.positive_inf, tally.negative_inf);
}

// Lets the GIL go, unless that would take longer than the scan.
std::vector<scan::Tally> tally_all(at::TensorList tensors) {
  constexpr int64_t kFewElements = 1 << 14;
  bool is_quick = tensors.size() <= 64 &&
                  std::all_of(tensors.begin(), tensors.end(), [](const at::Tensor& tensor) {
                    return !tensor.defined() || (tensor.is_cpu() && trace::is_plain(tensor) &&
                                                 tensor.numel() <= kFewElements);
                  });
  std::optional<py::gil_scoped_release> released;
  if (!is_quick) released.emplace();
  return trace::tally(tensors);
}

// Takes a list of tensors. Gives (nan, +inf, -inf, largest finite magnitude) for each.
py::object tally_each(Arguments arguments) {
  c10::SmallVector<at::Tensor, 8> tensors;
  for (PyObject* item : items_of(arguments.at(0))) {
    const at::Tensor* tensor = tensor_in(item);
    tensors.push_back(tensor ? *tensor : at::Tensor());
  }
  py::list rows;
  for (const scan::Tally& each : tally_all(tensors)) {
    rows.append(py::make_tuple(each.nan, each.positive_inf, each.negative_inf, each.largest));
  }
  return rows;
}

// Takes lists. Scans the gradient of each parameter in the first, then each item of the others: a
// tensor, a place, a float or None. Gives the largest magnitudes as doubles, and a list of
// (position, nan, +inf, -inf) for those that are not finite.
py::object survey(Arguments lists) {
  c10::SmallVector<at::Tensor, 64> tensors;
  c10::SmallVector<std::pair<size_t, double>, 8> numbers;
  for (size_t i = 0; i < lists.size(); ++i) {
    for (PyObject* item : items_of(lists[i])) {
      if (PyFloat_CheckExact(item)) numbers.emplace_back(tensors.size(), PyFloat_AS_DOUBLE(item));
      py::object held = PyTuple_Check(item) ? held_in(item) : py::object();
      const at::Tensor* tensor = tensor_in(held ? held.ptr() : item);
      tensors.push_back(!tensor ? at::Tensor() : i == 0 ? tensor->grad() : *tensor);
    }
  }

  std::vector<scan::Tally> tallies = tally_all(tensors);
  for (auto [position, number] : numbers) tallies[position] = tally_of(number);

  c10::SmallVector<double, 64> largest;
  py::list flawed;
  for (const scan::Tally& tally : tallies) {
    bool has_inf = tally.positive_inf || tally.negative_inf;
    if (tally.nan || has_inf) flawed.append(counts_at(largest.size(), tally));
    largest.push_back(tally.nan ? NAN : has_inf ? INFINITY : tally.largest);
  }
  return py::make_tuple(bytes_of(largest), flawed);
}

// Takes an optimizer's param_groups. Gives the version counter of each parameter, as int64.
py::object versions(Arguments arguments) {
  static const py::handle key = PyUnicode_InternFromString("params");
  c10::SmallVector<int64_t, 64> counters;
  for (PyObject* group : items_of(arguments.at(0))) {
    py::object parameters = py::handle(group)[key];
    for (PyObject* parameter : items_of(parameters.ptr())) {
      const at::Tensor* tensor = tensor_in(parameter);
      counters.push_back(tensor && !tensor->is_inference() ? tensor->_version() : 0);
    }
  }
  return bytes_of(counters);
}

// Takes three lists. Gives the addresses of the values of the dicts in the first, of the keys of
// the dicts in the second, and of the items of the lists in the third.
py::object identities(Arguments lists) {
  std::vector<PyObject*> members;
  for (bool keys : {false, true}) {
    for (PyObject* table : items_of(lists.at(keys))) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(table, &at, &key, &value);) {
        members.push_back(keys ? key : value);
      }
    }
  }
  for (PyObject* list : items_of(lists.at(2))) {
    for (PyObject* item : items_of(list)) members.push_back(item);
  }
  return bytes_of(members);
}

// Null unless it is a torch.Tensor itself, whose values lie as they are in the CPU's memory.
const at::Tensor* simple_tensor(py::handle object) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(object.ptr())) != THPVariableClass) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  bool simple = tensor.is_cpu() && trace::is_plain(tensor) && !tensor.is_conj() && !tensor.is_neg();
  return simple ? &tensor : nullptr;
}

bool is_small_and_contiguous(const at::Tensor& tensor) {
  constexpr size_t kMostBytes = 1 << 20;  // beyond this, torch's parallel copy is faster
  return tensor.is_contiguous() && tensor.numel() > 0 && tensor.nbytes() <= kMostBytes;
}

// Null if there is anything in it but tuples, numbers, text and small simple tensors.
py::object copy_simple(py::handle value) {
  PyObject* object = value.ptr();
  if (PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object) || value.is_none()) {
    return py::reinterpret_borrow<py::object>(value);
  }
  if (PyTuple_CheckExact(object)) {
    py::tuple copies(PyTuple_GET_SIZE(object));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object); ++i) {
      py::object copy = copy_simple(PyTuple_GET_ITEM(object, i));
      if (!copy) return {};
      PyTuple_SET_ITEM(copies.ptr(), i, copy.release().ptr());
    }
    return copies;
  }
  const at::Tensor* tensor = simple_tensor(value);
  if (!tensor || tensor->requires_grad() || !is_small_and_contiguous(*tensor)) return {};
  at::Tensor copy = compat::empty_on_cpu(tensor->sizes(), tensor->scalar_type());
  std::memcpy(copy.mutable_data_ptr(), tensor->const_data_ptr(), tensor->nbytes());
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(copy)));
}

// What a micro-batch starts from: a copy of a tuple of arguments, or None if they are not simple;
// the state of torch's CPU generator; and whether autocast is on for any device.
py::object capture(Arguments arguments) {
  at::Tensor state = compat::cpu_random_state();
  c10::DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  py::object copy = copy_simple(arguments.at(0));
  return py::make_tuple(copy ? copy : py::none(), state,
                        !excluded.isSupersetOf(c10::autocast_dispatch_keyset));
}

// Takes a list of places and one of tensors, and copies what each place holds into its tensor, or
// holds None where that is None. Gives what they held, or None unless all were simple and alike.
py::object copy_buffers(Arguments lists) {
  Arguments places = items_of(lists.at(0)), targets = items_of(lists.at(1));
  py::list all_held;
  for (size_t i = 0; i < places.size(); ++i) {
    py::object held = held_in(places[i]);
    if (!held) return py::none();
    all_held.append(held);
    if (held.is_none() && targets.at(i) == Py_None) continue;
    const at::Tensor *from = simple_tensor(held), *to = simple_tensor(targets.at(i));
    if (!from || !to || !is_small_and_contiguous(*from) || !to->is_contiguous() ||
        from->sizes() != to->sizes() || from->dtype() != to->dtype()) {
      return py::none();
    }
    std::memcpy(to->mutable_data_ptr(), from->const_data_ptr(), from->nbytes());
  }
  return all_held;
}

// The value of a simple floating-point tensor with one element, and None for anything else.
py::object read_scalar(Arguments arguments) {
  const at::Tensor* tensor = simple_tensor(arguments.at(0));
  if (!tensor || tensor->numel() != 1 || tensor->is_complex()) return py::none();
  auto format = device::format_of(tensor->scalar_type());
  if (!format) return py::none();
  return py::float_(scan::decode(tensor->const_data_ptr(), *format));
}

// Not through pybind11's dispatcher, which with cold caches takes longer than most of the above.
template <py::object (*function)(Arguments)>
void define(py::module_& module, const char* name) {
  auto call = [](PyObject*, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      return function({arguments, static_cast<size_t>(count)}).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  auto untyped = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+call));
  static PyMethodDef definition{name, untyped, METH_FASTCALL, nullptr};
  module.attr(name) = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
}

}  // namespace

void bind_watch(py::module_& module) {
  define<tally_each>(module, "tally");
  define<survey>(module, "survey");
  define<versions>(module, "versions");
  define<identities>(module, "identities");
  define<capture>(module, "capture");
  define<copy_buffers>(module, "copy_buffers");
  define<read_scalar>(module, "read_scalar");
}

}  // namespace anomaly::python
