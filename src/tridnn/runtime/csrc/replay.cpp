// Replays plans that Python wrote as plain data, with no interpreter lock. It knows no primitive and makes no choice.
//
// A Program allocates, patches and launches. A Front stands in the dispatcher before one of our Python overrides: it
// hashes the raw arguments and the environment, and replays what Python did for them before. On a miss, and at any
// trouble, the call goes on to Python.

#define AT_PER_OPERATOR_HEADERS  // or PyTorch's headers declare every operator, which takes seconds

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>
#include <c10/util/bit_cast.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <cstring>
#include <deque>
#include <mutex>
#include <string_view>
#include <unordered_map>

namespace at::autocast {  // from ATen/autocast_mode.h, which includes all of ATen regardless
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
}

namespace {

using Address = uintptr_t;
using Tensors = c10::SmallVector<at::Tensor, 12>;
using Layout = std::tuple<std::vector<int64_t>, std::vector<int64_t>, at::ScalarType>;  // shape, strides, dtype

// Program

struct LaunchConfig {  // CUlaunchConfig
  std::array<unsigned, 7> geometry;
  void* stream;
  void* attributes;
  unsigned attribute_count;
};

enum Driver { kLaunchKernel, kReplaceMapAddress, kGetContext, kSetContext, kDeviceContext };

struct alignas(128) ParameterBlock {  // a CUtensorMap must be aligned
  char bytes[128];
};

// The fields are those of runtime/commands.py, with each buffer resolved to a source and an offset.
struct Program {
  using AddressSlots = std::vector<std::tuple<size_t, size_t, int64_t>>;
  using ScalarSlots = std::vector<std::tuple<size_t, size_t, bool>>;
  using Kernels =
      std::vector<std::tuple<Address, std::array<unsigned, 7>, size_t, unsigned, std::vector<size_t>, int64_t>>;

  c10::Device device;
  std::array<Address, 5> driver;  // indexed by Driver
  std::vector<Layout> outputs;
  size_t workspace_bytes;
  std::string parameters;
  AddressSlots pointers, tensor_maps;
  ScalarSlots scalars;
  Kernels kernels;

  c10::Allocator* allocator() const {
    return device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetAllocator(device.type());
  }

  at::Tensor allocate(const Layout& layout) const {
    const auto& [shape, strides, dtype] = layout;
    const c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    return at::detail::empty_strided_generic(shape, strides, allocator(), keys, dtype);
  }

  // Appends the outputs to `sources`, in which a tensor may be undefined. The program's device must be current.
  bool run(Tensors& sources, c10::ArrayRef<double> scalar_values, void* workspace) const {
    for (const Layout& output : outputs) sources.push_back(allocate(output));
    c10::SmallVector<char*, 24> bases;
    for (const at::Tensor& tensor : sources) {
      const bool has_elements = tensor.defined() && tensor.numel() > 0;
      if (has_elements && !tensor.storage().data()) return false;  // its storage was freed
      bases.push_back(has_elements ? static_cast<char*>(tensor.data_ptr()) : nullptr);
    }
    const c10::DataPtr scratch =
        workspace || !workspace_bytes ? c10::DataPtr() : allocator()->allocate(workspace_bytes);
    bases.push_back(static_cast<char*>(workspace ? workspace : scratch.get()));

    thread_local std::vector<ParameterBlock> blocks;
    blocks.resize(std::max(blocks.size(), parameters.size() / sizeof(ParameterBlock) + 1));
    char* data = reinterpret_cast<char*>(blocks.data());
    std::memcpy(data, parameters.data(), parameters.size());
    return ensure_context() && patch(data, bases, scalar_values) && launch(data);
  }

 private:
  template <typename... Arguments>
  bool call_driver(Driver function, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(driver[function])(arguments...) == 0;
  }

  // A new thread has no context until its first call into CUDA, and a cached allocation makes none.
  bool ensure_context() const {
    void* current = nullptr;
    return call_driver(kGetContext, &current) && (current || call_driver(kSetContext, driver[kDeviceContext]));
  }

  bool patch(char* data, c10::ArrayRef<char*> bases, c10::ArrayRef<double> values) const {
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

  bool launch(char* data) const {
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
};

// The cache

// What Python did for one key. With no program, it passed the call on to PyTorch's kernel.
struct Replay {
  std::shared_ptr<Program> program;
  std::vector<int> tensors;                        // each of the program's, among the call's; -1 for none
  std::vector<std::pair<int, double>> scalars;     // each of the program's: an argument of the call, or -1 and a value
  std::vector<std::variant<int, Layout>> results;  // each of the call's: an output, -1 for none, or an empty tensor
  std::vector<std::pair<std::string, std::string>> labels;
  int64_t uncounted_calls = 0;
};

// The options in force, as core/scopes.py publishes them. Equal numbers stand for equal options.
struct Scopes {
  std::vector<std::pair<unsigned long, int64_t>> threads;  // the main thread, then those with an open block
  int64_t workers = 0, backward = 0;                       // for any other thread: outside a backward pass, and in one
  int64_t first_current_node = -1;  // the main thread's nodes from this one on were recorded under its present blocks
};

struct Key {
  c10::SmallVector<int64_t, 128> words;
  void add(int64_t word) { words.push_back(word); }
  void add(c10::IntArrayRef list) {
    add(list.size());
    words.append(list.begin(), list.end());
  }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(words.data()), words.size() * 8}; }
};

// `mutex` guards the rest. Nothing here holds a Python object, and it is never destroyed: threads outlive `main`.
struct Cache {
  std::mutex mutex;
  std::unordered_map<std::string_view, std::shared_ptr<Replay>> replays;
  std::deque<std::string> keys;  // oldest first; the map's keys point into these
  std::vector<std::shared_ptr<Replay>> uncounted;
  Scopes scopes;
  uint64_t main_thread_number = 0;  // as autograd's nodes know it
  int64_t generation = 0;
}& cache = *new Cache;

// The call that Python is serving on this thread, and may install a Replay for.
struct Miss {
  int64_t site, generation;
  const Key& key;
  const Key& environment;
};
thread_local const Miss* pending = nullptr;
thread_local bool bypassed = false;

Key environment() {
  const at::Context& context = at::globalContext();
  Key key;
  key.add(context.deterministicCuDNN() | context.deterministicAlgorithms() << 1 | context.userEnabledCuDNN() << 2 |
          context.userEnabledMkldnn() << 3 | at::GradMode::is_enabled() << 4);
  const char* tf32_override = std::getenv("NVIDIA_TF32_OVERRIDE");
  key.add(tf32_override && std::string_view(tf32_override) == "0");
  for (const auto op : {at::Float32Op::CONV, at::Float32Op::RNN, at::Float32Op::MATMUL}) {
    key.add(static_cast<int64_t>(context.float32Precision(at::Float32Backend::CUDA, op)));
  }
  return key;
}

// The number of this thread's options, or -1 where only Python can tell. The caller holds the mutex.
int64_t options_number() {
  const Scopes& scopes = cache.scopes;
  const unsigned long thread = PyThread_get_thread_ident();
  if (thread == scopes.threads.front().first) cache.main_thread_number = at::RecordFunction::currentThreadId();
  const auto node = scopes.first_current_node < 0 ? nullptr : torch::autograd::get_current_node();
  if (node && (node->thread_id() != cache.main_thread_number || at::GradMode::is_enabled() ||
               node->sequence_nr() < static_cast<uint64_t>(scopes.first_current_node))) {
    return -1;
  }
  for (const auto& [id, number] : scopes.threads) {
    if (id == thread) return number;
  }
  return node ? scopes.backward : scopes.workers;
}

// Adds an argument to the key, and its tensors to `tensors`. False for one that only Python can judge.
bool describe(const c10::IValue& value, Key& key, Tensors& tensors) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
    key.add(-1);
  } else if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.has_storage() || tensor.is_nested() || tensor.key_set().has(c10::DispatchKey::Python) ||
        tensor._fw_grad(0).defined()) {
      return false;
    }
    const Address address =
        reinterpret_cast<Address>(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
    key.add(tensor.sizes());
    key.add(tensor.strides());
    key.add(static_cast<int64_t>(tensor.key_set().raw_repr()));
    key.add(static_cast<int64_t>(tensor.scalar_type()) | (address % 16 == 0) << 8 | tensor.requires_grad() << 9 |
            (tensor.get_device() + 1) << 10);
    tensors.push_back(tensor);
  } else if (value.isInt() || value.isBool()) {
    key.add({0, value.isInt() ? value.toInt() : value.toBool()});
  } else if (value.isDouble()) {
    key.add({1, c10::bit_cast<int64_t>(value.toDouble())});
  } else if (value.isString()) {
    const std::string& text = value.toStringRef();
    key.add({2, static_cast<int64_t>(text.size())});
    const size_t start = key.words.size();
    key.words.resize(start + text.size() / sizeof(int64_t) + 1);
    std::memcpy(&key.words[start], text.data(), text.size());
  } else if (value.isList()) {
    key.add(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) {
      if (!describe(item, key, tensors)) return false;
    }
  } else {
    return false;
  }
  return true;
}

class Front final : public c10::OperatorKernel {
 public:
  Front(int64_t site, uint64_t scalar_mask, c10::SafeKernelFunction python, c10::SafeKernelFunction pytorch)
      : site_(site), scalar_mask_(scalar_mask), python_(std::move(python)), pytorch_(std::move(pytorch)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const Key switches = environment();
    const auto modes = c10::impl::tls_local_dispatch_key_set();  // autocast, tracers, transforms
    Key key = switches;
    key.add({site_, static_cast<int64_t>(modes.included_.raw_repr()), static_cast<int64_t>(modes.excluded_.raw_repr()),
             static_cast<int64_t>(at::autocast::get_autocast_dtype(at::kCUDA))});
    Tensors tensors;
    bool is_known = !bypassed;
    for (size_t place = 0; is_known && place < arguments.size(); ++place) {
      is_known = scalar_mask_ >> place & 1 || describe(arguments[place], key, tensors);
    }
    Miss miss{site_, 0, key, switches};
    std::shared_ptr<Replay> replay;
    if (is_known) {
      const std::lock_guard lock(cache.mutex);
      key.add(options_number());
      is_known = key.words.back() >= 0;
      miss.generation = cache.generation;
      if (const auto found = cache.replays.find(key.bytes()); found != cache.replays.end()) replay = found->second;
    }
    if (replay && !replay->program) return pytorch_.callBoxed(op, keys, stack);
    if (replay && run(replay, op.schema(), arguments, tensors, stack)) return;
    tensors.clear();
    const auto restore = c10::make_scope_exit([outer = pending] { pending = outer; });
    pending = is_known ? &miss : nullptr;
    python_.callBoxed(op, keys, stack);
  }

 private:
  static bool run(const std::shared_ptr<Replay>& replay, const c10::FunctionSchema& schema,
                  c10::ArrayRef<c10::IValue> arguments, const Tensors& given, c10::Stack* stack) {
    const Program& program = *replay->program;
    Tensors sources;
    for (const int place : replay->tensors) sources.push_back(place < 0 ? at::Tensor() : given[place]);
    c10::SmallVector<double, 4> scalars;
    for (const auto& [place, value] : replay->scalars)
      scalars.push_back(place < 0 ? value : arguments[place].toDouble());
    const c10::DeviceGuard on_device(program.device);
    if (!program.run(sources, scalars, nullptr)) return false;

    Tensors results;
    for (const auto& result : replay->results) {
      const int* output = std::get_if<int>(&result);
      results.push_back(!output       ? program.allocate(std::get<Layout>(result))
                        : *output < 0 ? at::Tensor()
                                      : sources[replay->tensors.size() + *output]);
    }
    torch::jit::drop(*stack, arguments.size());
    if (schema.returns().front().type()->kind() == c10::TypeKind::ListType) {
      stack->emplace_back(c10::List<at::Tensor>(at::TensorList(results)));
    } else {
      for (at::Tensor& result : results) stack->emplace_back(std::move(result));
    }
    const std::lock_guard lock(cache.mutex);
    if (replay->uncounted_calls++ == 0) cache.uncounted.push_back(replay);
    return true;
  }

  int64_t site_;
  uint64_t scalar_mask_;  // the arguments that are patched at launch, and so are not in the key
  c10::SafeKernelFunction python_, pytorch_;
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// The Front of one operator at one dispatch key, for as long as this object lives.
std::unique_ptr<torch::Library> register_front(const std::string& name, const std::string& overload,
                                               const std::string& key_name, int64_t site, uint64_t scalar_mask,
                                               c10::SafeKernelFunction pytorch) {
  const c10::DispatchKey key = c10::parseDispatchKey(key_name);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  auto front = std::make_unique<Front>(site, scalar_mask, op.getComputedKernelForDispatchKey(key), std::move(pytorch));
  const std::string owner = name.substr(0, name.find("::"));
  auto library = std::make_unique<torch::Library>(torch::Library::IMPL, owner, key, __FILE__, __LINE__);
  Silence silence;  // to override a kernel is the point
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  library->impl((overload.empty() ? name : name + "." + overload).c_str(),
                torch::CppFunction::makeFromBoxedFunctor(std::move(front)));
  return library;
}

// Keeps a Replay for the pending call, unless the switches, the options or the plans have changed since it missed.
void install(Replay replay, size_t capacity) {
  const std::lock_guard lock(cache.mutex);
  if (!pending || pending->generation != cache.generation || pending->environment.bytes() != environment().bytes() ||
      cache.replays.count(pending->key.bytes())) {
    return;
  }
  for (; cache.keys.size() >= capacity; cache.keys.pop_front()) cache.replays.erase(cache.keys.front());
  cache.replays[cache.keys.emplace_back(pending->key.bytes())] = std::make_shared<Replay>(std::move(replay));
}

struct Registration {
  std::unique_ptr<torch::Library> library;
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  namespace py = pybind11;

  py::class_<Program, std::shared_ptr<Program>>(module, "Program")
      .def(py::init<c10::Device, std::array<Address, 5>, std::vector<Layout>, size_t, std::string,
                    Program::AddressSlots, Program::AddressSlots, Program::ScalarSlots, Program::Kernels>())
      .def("run", torch::wrap_pybind_function_no_gil(
                      [](const Program& program, const std::vector<std::optional<at::Tensor>>& given,
                         const std::vector<double>& scalars,
                         const std::optional<at::Tensor>& workspace) -> std::optional<std::vector<at::Tensor>> {
                        Tensors sources;
                        for (const auto& tensor : given) sources.push_back(tensor.value_or(at::Tensor()));
                        const c10::DeviceGuard on_device(program.device);
                        if (!program.run(sources, scalars, workspace ? workspace->data_ptr() : nullptr)) return {};
                        return std::vector<at::Tensor>(sources.begin() + given.size(), sources.end());
                      }));

  py::class_<Registration>(module, "Registration")
      .def(py::init([](const std::string& name, const std::string& overload, const std::string& key, int64_t site,
                       uint64_t scalar_mask, const c10::SafeKernelFunction& pytorch) {
        return Registration{register_front(name, overload, key, site, scalar_mask, pytorch)};
      }))
      .def("remove", [](Registration& registration) { registration.library.reset(); });

  module.def("pending_options",
             [](int64_t site) { return pending && pending->site == site ? pending->key.words.back() : -1; });
  module.def("install",
             [](size_t capacity, std::shared_ptr<Program> program, decltype(Replay::tensors) tensors,
                decltype(Replay::scalars) scalars, decltype(Replay::results) results, decltype(Replay::labels) labels) {
               install(Replay{program, tensors, scalars, results, labels}, capacity);
             });
  module.def("bypass", [](bool on) { bypassed = on; });
  module.def("publish",
             [](decltype(Scopes::threads) threads, int64_t workers, int64_t backward, int64_t first_current_node) {
               const std::lock_guard lock(cache.mutex);
               cache.scopes = Scopes{std::move(threads), workers, backward, first_current_node};
               ++cache.generation;
             });
  module.def("forget", [] {
    const std::lock_guard lock(cache.mutex);
    cache.replays.clear();
    cache.keys.clear();
    ++cache.generation;
  });
  module.def("size", [] {
    const std::lock_guard lock(cache.mutex);
    return cache.replays.size();
  });
  module.def("take_counts", [] {
    const std::lock_guard lock(cache.mutex);
    std::vector<std::pair<decltype(Replay::labels), int64_t>> counts;
    for (const auto& replay : std::exchange(cache.uncounted, {})) {
      counts.emplace_back(replay->labels, std::exchange(replay->uncounted_calls, 0));
    }
    return counts;
  });
}
