// A Front hashes the raw arguments of a call and the environment, and replays what Python did for them before. On a
// miss, and at any trouble, the call goes on to Python.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/bit_cast.h>
#include <pthread.h>
#include <torch/csrc/autograd/function.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "replay.h"

namespace at::autocast {  // from ATen/autocast_mode.h, which includes all of ATen regardless
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
}

namespace tridnn {
namespace {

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
thread_local bool falling_back = false;  // operators that PyTorch's kernel calls in turn are its own too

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
  const auto thread = static_cast<unsigned long>(pthread_self());  // as `threading.get_ident`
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

bool fits_fp32(double scalar) { return scalar == 0 || std::abs(scalar) >= 1e-30; }  // as bindings/launch.py asks

class Front final : public c10::OperatorKernel {
 public:
  Front(int64_t site, uint64_t scalar_mask, c10::SafeKernelFunction python, c10::SafeKernelFunction pytorch)
      : site_(site), scalar_mask_(scalar_mask), python_(std::move(python)), pytorch_(std::move(pytorch)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (falling_back) return pytorch_.callBoxed(op, keys, stack);
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const Key switches = environment();
    const auto modes = c10::impl::tls_local_dispatch_key_set();  // autocast, tracers, transforms
    Key key = switches;
    key.add({site_, static_cast<int64_t>(modes.included_.raw_repr()), static_cast<int64_t>(modes.excluded_.raw_repr()),
             static_cast<int64_t>(at::autocast::get_autocast_dtype(at::kCUDA))});
    Tensors tensors;
    bool is_known = !bypassed;
    for (size_t place = 0; is_known && place < arguments.size(); ++place) {
      const c10::IValue& argument = arguments[place];
      is_known = scalar_mask_ >> place & 1 ? fits_fp32(argument.toDouble()) : describe(argument, key, tensors);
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
    if (replay && !replay->program) {
      falling_back = !replay->labels.empty();
      const auto restore = c10::make_scope_exit([] { falling_back = false; });
      if (falling_back) count(replay);
      return pytorch_.callBoxed(op, keys, stack);
    }
    if (replay && run(replay, arguments, tensors, stack)) return;
    tensors.clear();
    const auto restore = c10::make_scope_exit([outer = pending] { pending = outer; });
    pending = is_known ? &miss : nullptr;
    python_.callBoxed(op, keys, stack);
  }

 private:
  static bool run(const std::shared_ptr<Replay>& replay, c10::ArrayRef<c10::IValue> arguments, const Tensors& given,
                  c10::Stack* stack) {
    const Program& program = *replay->program;
    Tensors sources;
    for (const int place : replay->tensors) sources.push_back(place < 0 ? at::Tensor() : given[place]);
    c10::SmallVector<double, 4> scalars;
    for (const auto& [place, value] : replay->scalars)
      scalars.push_back(place < 0 ? value : arguments[place].toDouble());
    const c10::DeviceGuard on_device(program.device);
    if (!program.run(sources, scalars, nullptr)) return false;

    torch::jit::drop(*stack, arguments.size());
    for (const auto& result : replay->results) {
      const int* output = std::get_if<int>(&result);
      stack->emplace_back(!output       ? program.allocate(std::get<Layout>(result))
                          : *output < 0 ? at::Tensor()
                                        : sources[replay->tensors.size() + *output]);
    }
    count(replay);
    return true;
  }

  static void count(const std::shared_ptr<Replay>& replay) {
    const std::lock_guard lock(cache.mutex);
    if (replay->uncounted_calls++ == 0) cache.uncounted.push_back(replay);
  }

  int64_t site_;
  uint64_t scalar_mask_;  // the arguments that are patched at launch, and so are not in the key
  c10::SafeKernelFunction python_, pytorch_;
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

std::shared_ptr<void> register_front(const std::string& name, const std::string& overload, const std::string& key_name,
                                     int64_t site, uint64_t scalar_mask, const c10::SafeKernelFunction& pytorch) {
  const c10::DispatchKey key = c10::parseDispatchKey(key_name);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(name.c_str(), overload.c_str());
  auto front = std::make_unique<Front>(site, scalar_mask, op.getComputedKernelForDispatchKey(key), pytorch);
  auto kernel = c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::move(front)));
  Silence silence;  // to override a kernel is the point
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  return std::make_shared<c10::RegistrationHandleRAII>(
      dispatcher.registerImpl(op.operator_name(), key, std::move(kernel), {}, nullptr, "registered at " __FILE__));
}

int64_t pending_options(int64_t site) { return pending && pending->site == site ? pending->key.words.back() : -1; }

void install(Replay replay, size_t capacity) {
  const std::lock_guard lock(cache.mutex);
  if (!pending || pending->generation != cache.generation || pending->environment.bytes() != environment().bytes() ||
      cache.replays.count(pending->key.bytes())) {
    return;
  }
  for (; cache.keys.size() >= capacity; cache.keys.pop_front()) cache.replays.erase(cache.keys.front());
  cache.replays[cache.keys.emplace_back(pending->key.bytes())] = std::make_shared<Replay>(std::move(replay));
}

void bypass(bool on) { bypassed = on; }

void publish(Scopes scopes) {
  const std::lock_guard lock(cache.mutex);
  cache.scopes = std::move(scopes);
  ++cache.generation;
}

void forget() {
  const std::lock_guard lock(cache.mutex);
  cache.replays.clear();
  cache.keys.clear();
  ++cache.generation;
}

size_t size() {
  const std::lock_guard lock(cache.mutex);
  return cache.replays.size();
}

Counts take_counts() {
  const std::lock_guard lock(cache.mutex);
  Counts counts;
  for (const auto& replay : std::exchange(cache.uncounted, {})) {
    counts.emplace_back(replay->labels, std::exchange(replay->uncounted_calls, 0), replay->program != nullptr);
  }
  return counts;
}

}  // namespace tridnn
