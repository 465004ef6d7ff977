// The Python class `Program`.

#include <torch/csrc/utils/pybind.h>

#include "replay.h"

namespace tridnn {

pybind11::cpp_function run_method(pybind11::handle program_class);  // bind_run.cpp

void bind_program(pybind11::module_& module) {
  pybind11::class_<Program, std::shared_ptr<Program>> program(module, "Program");
  program.def(pybind11::init<c10::Device, std::array<Address, 5>, std::vector<Layout>, size_t, std::string,
                             Program::AddressSlots, Program::AddressSlots, Program::ScalarSlots, Program::Kernels>());
  program.attr("run") = run_method(program);
}

}  // namespace tridnn
