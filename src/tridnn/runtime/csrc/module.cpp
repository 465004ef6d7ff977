// The Python module, with the bindings of the fronts and their cache.

#include <ATen/core/boxing/KernelFunction.h>
#include <torch/csrc/utils/pybind.h>

#include "replay.h"

namespace py = pybind11;

namespace tridnn {

void bind_program(py::module_& module);  // bind_program.cpp

struct Registration {
  std::shared_ptr<void> front;
};

PYBIND11_MODULE(MODULE_NAME, module) {
  bind_program(module);

  py::class_<Registration>(module, "Registration")
      .def(py::init([](const std::string& name, const std::string& overload, const std::string& key, int64_t site,
                       uint64_t scalar_mask, const c10::SafeKernelFunction& pytorch) {
        return Registration{register_front(name, overload, key, site, scalar_mask, pytorch)};
      }))
      .def("remove", [](Registration& registration) { registration.front.reset(); });

  module.def("pending_options", pending_options);
  module.def("install",
             [](size_t capacity, std::shared_ptr<Program> program, decltype(Replay::tensors) tensors,
                decltype(Replay::scalars) scalars, decltype(Replay::results) results, Labels labels) {
               install(Replay{program, tensors, scalars, results, labels}, capacity);
             });
  module.def("bypass", bypass);
  module.def("publish",
             [](decltype(Scopes::threads) threads, int64_t workers, int64_t backward, int64_t first_current_node) {
               publish(Scopes{std::move(threads), workers, backward, first_current_node});
             });
  module.def("forget", forget);
  module.def("size", size);
  module.def("take_counts", take_counts);
}

}  // namespace tridnn
