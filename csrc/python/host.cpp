#include "python/host.h"

#include "device/slots.h"
#include "python/tensors.h"
#include "trace/mode.h"
#include "trace/pass.h"
#include "trace/site.h"

namespace anomaly::python {
namespace {

py::object torch_helper(const char* name) {
  return py::module_::import("anomaly._torch").attr(name);
}

std::vector<at::Tensor> unwrap_subclass(const at::Tensor& tensor) {
  trace::Gil gil;
  try {
    py::object parts = torch_helper("unwrap")(tensor);
    if (!parts.is_none()) return tensors_in(parts);
  } catch (const py::error_already_set&) {  // the subclass's own code failed
  }
  trace::count_unchecked(Py_TYPE(py::cast(tensor).ptr())->tp_name);
  return {};
}

std::vector<trace::Saved> saved_by_node(compat::Node& node) {
  trace::Pass* pass = trace::Pass::current();
  if (!pass || pass->saved_reads_left == 0) return {};
  --pass->saved_reads_left;
  trace::Gil gil;
  std::vector<trace::Saved> saved;
  try {
    for (py::handle item : torch_helper("saved_by")(wrap(node.getptr()))) {
      auto [name, value] = item.cast<std::pair<std::string, py::object>>();
      bool is_tensor = THPVariable_Check(value.ptr());
      saved.push_back({trace::intern(name),
                       is_tensor ? THPVariable_Unpack(value.ptr()) : at::Tensor(),
                       is_tensor ? 0 : value.cast<double>()});
    }
  } catch (const py::error_already_set&) {  // the report does without them
  }
  return saved;
}

py::object cuda_helper(const char* name) {
  return py::module_::import("anomaly._native.cuda").attr(name);
}

device::Config load_device_config() {
  trace::Gil gil;
  py::dict given = cuda_helper("device_config")();
  auto text = [&](const char* key) { return given[key].cast<std::string>(); };
  return {
      text("nvrtc_path"),
      text("torch_cuda_path"),
      text("kernel_source"),
      text("bits_source"),
      given["force_aten"].cast<bool>() || trace::mode.defer_on_cpu,
      [] {
        trace::Gil held;
        return py::module_::import("torch.cuda").attr("is_current_stream_capturing")().cast<bool>();
      },
      [](const std::string& message) {
        trace::Gil held;
        if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) < 0)
          PyErr_WriteUnraisable(nullptr);
      }};
}

}  // namespace

void connect_host() {
  trace::host.unwrap = unwrap_subclass;
  trace::host.saved_by = saved_by_node;
  device::configure(load_device_config);
}

}  // namespace anomaly::python
