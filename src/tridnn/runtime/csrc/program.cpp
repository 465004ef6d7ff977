// Allocates a Program's outputs, patches its parameters, and launches its kernels.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>

#include "replay.h"

namespace tridnn {
namespace {

struct LaunchConfig {  // CUlaunchConfig
  std::array<unsigned, 7> geometry;
  void* stream;
  void* attributes;
  unsigned attribute_count;
};

struct alignas(128) ParameterBlock {  // a CUtensorMap must be aligned
  char bytes[128];
};

c10::Allocator* allocator(c10::Device device) {
  return device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetAllocator(device.type());
}

}  // namespace

at::Tensor Program::allocate(const Layout& layout) const {
  const auto& [shape, strides, dtype] = layout;
  const c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return at::detail::empty_strided_generic(shape, strides, allocator(device), keys, dtype);
}

bool Program::run(Tensors& sources, c10::ArrayRef<double> scalar_values, void* workspace) const {
  for (const Layout& output : outputs) sources.push_back(allocate(output));
  c10::SmallVector<char*, 24> bases;
  for (const at::Tensor& tensor : sources) {
    const bool has_elements = tensor.defined() && tensor.numel() > 0;
    if (has_elements && !tensor.storage().data()) return false;  // its storage was freed
    bases.push_back(has_elements ? static_cast<char*>(tensor.data_ptr()) : nullptr);
  }
  const c10::DataPtr scratch =
      workspace || !workspace_bytes ? c10::DataPtr() : allocator(device)->allocate(workspace_bytes);
  bases.push_back(static_cast<char*>(workspace ? workspace : scratch.get()));

  thread_local std::vector<ParameterBlock> blocks;
  blocks.resize(std::max(blocks.size(), parameters.size() / sizeof(ParameterBlock) + 1));
  char* data = reinterpret_cast<char*>(blocks.data());
  std::memcpy(data, parameters.data(), parameters.size());
  return ensure_context() && patch(data, bases, scalar_values) && launch(data);
}

template <typename... Arguments>
bool Program::call_driver(Driver function, Arguments... arguments) const {
  return reinterpret_cast<int (*)(Arguments...)>(driver[function])(arguments...) == 0;
}

// A new thread has no context until its first call into CUDA, and a cached allocation makes none.
bool Program::ensure_context() const {
  void* current = nullptr;
  return call_driver(kGetContext, &current) && (current || call_driver(kSetContext, driver[kDeviceContext]));
}

bool Program::patch(char* data, c10::ArrayRef<char*> bases, c10::ArrayRef<double> values) const {
  for (const auto& [at, source, offset] : pointers) {
    const char* address = bases[source] + offset;
    std::memcpy(data + at, &address, sizeof address);
  }
  for (const auto& [at, index, is_remainder] : scalars) {
    const float rounded = static_cast<float>(values[index]);
    const float value = is_remainder ? static_cast<float>(values[index] - rounded) : rounded;
    std::memcpy(data + at, &value, sizeof value);
  }
  for (const auto& [at, source, offset] : tensor_maps) {
    if (!call_driver(kReplaceMapAddress, data + at, bases[source] + offset)) return false;
  }
  return true;
}

bool Program::launch(char* data) const {
  const c10::impl::VirtualGuardImpl backend(device.type());
  void* stream = device.is_cuda() ? backend.getStream(device).native_handle() : nullptr;
  c10::SmallVector<void*, 160> arguments;
  for (const auto& [function, geometry, attributes_at, attribute_count, parameters_at, repeats] : kernels) {
    const LaunchConfig config{geometry, stream, data + attributes_at, attribute_count};
    arguments.clear();
    for (const size_t at : parameters_at) arguments.push_back(data + at);
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      if (!call_driver(kLaunchKernel, &config, function, arguments.data(), static_cast<void*>(nullptr))) return false;
    }
  }
  return true;
}

}  // namespace tridnn
