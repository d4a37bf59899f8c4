// Tensors and autograd nodes, to and from Python. The GIL is held.
#pragma once

#include "torch_compat.h"
// torch_compat.h comes first.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

namespace anomaly::python {

namespace py = pybind11;

// An item that is no tensor, such as None or a GradientEdge, gives an undefined one.
inline std::vector<at::Tensor> tensors_in(py::handle items) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(py::len_hint(items));
  for (py::handle item : items) {
    tensors.push_back(THPVariable_Check(item.ptr()) ? THPVariable_Unpack(item.ptr())
                                                    : at::Tensor());
  }
  return tensors;
}

inline py::object wrap(const compat::NodePtr& node) {
  return py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node));
}

// Null for a custom Function's context that has outlived its node.
inline compat::NodePtr node_in(py::handle grad_fn) {
  if (torch::autograd::THPCppFunction_Check(grad_fn.ptr())) {
    return reinterpret_cast<torch::autograd::THPCppFunction*>(grad_fn.ptr())->cdata;
  }
  if (!THPFunction_Check(grad_fn.ptr())) throw py::type_error("not an autograd function");
  return compat::strong(reinterpret_cast<THPFunction*>(grad_fn.ptr())->cdata);
}

}  // namespace anomaly::python
