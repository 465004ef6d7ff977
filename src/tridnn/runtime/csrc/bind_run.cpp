// `Program.run`, the one binding that a warm call goes through.

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "replay.h"

namespace tridnn {

pybind11::cpp_function run_method(pybind11::handle program_class) {
  const auto run = [](const Program& program, const std::vector<std::optional<at::Tensor>>& given,
                      const std::vector<double>& scalars,
                      const std::optional<at::Tensor>& workspace) -> std::optional<std::vector<at::Tensor>> {
    Tensors sources;
    for (const auto& tensor : given) sources.push_back(tensor.value_or(at::Tensor()));
    const c10::DeviceGuard on_device(program.device);
    if (!program.run(sources, scalars, workspace ? workspace->data_ptr() : nullptr)) return {};
    return std::vector<at::Tensor>(sources.begin() + given.size(), sources.end());
  };
  return {torch::wrap_pybind_function_no_gil(run), pybind11::name("run"), pybind11::is_method(program_class)};
}

}  // namespace tridnn
