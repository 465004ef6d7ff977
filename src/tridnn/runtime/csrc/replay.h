// Replays plans that Python wrote as plain data, with no interpreter lock. It knows no primitive and makes no choice.
//
// A Program (program.cpp) allocates, patches and launches. A Front (front.cpp) stands in the dispatcher before one of
// our Python overrides. The other files give both to Python. There are several so that they compile side by side.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

namespace c10 {
class SafeKernelFunction;
}

namespace tridnn {

using Address = uintptr_t;
using Tensors = c10::SmallVector<at::Tensor, 12>;
using Layout = std::tuple<std::vector<int64_t>, std::vector<int64_t>, at::ScalarType>;  // shape, strides, dtype

// The fields are those of runtime/commands.py, with each buffer resolved to a source and an offset.
struct Program {
  enum Driver { kLaunchKernel, kReplaceMapAddress, kGetContext, kSetContext, kDeviceContext };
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

  at::Tensor allocate(const Layout& layout) const;

  // Appends the outputs to `sources`, in which a tensor may be undefined. The program's device must be current.
  bool run(Tensors& sources, c10::ArrayRef<double> scalar_values, void* workspace) const;

 private:
  template <typename... Arguments>
  bool call_driver(Driver function, Arguments... arguments) const;
  bool ensure_context() const;
  bool patch(char* data, c10::ArrayRef<char*> bases, c10::ArrayRef<double> values) const;
  bool launch(char* data) const;
};

using Labels = std::vector<std::pair<std::string, std::string>>;  // each layer, and its solver or its refusal
using Counts = std::vector<std::tuple<Labels, int64_t, bool>>;    // calls, and whether our kernels served them

// What Python did for one key. With no program, it passed the call on to PyTorch's kernel: with labels, as a fallback.
struct Replay {
  std::shared_ptr<Program> program;
  std::vector<int> tensors;                        // each of the program's, among the call's; -1 for none
  std::vector<std::pair<int, double>> scalars;     // each of the program's: an argument of the call, or -1 and a value
  std::vector<std::variant<int, Layout>> results;  // each of the call's: an output, -1 for none, or an empty tensor
  Labels labels;
  int64_t uncounted_calls = 0;
};

// The options in force, as core/scopes.py publishes them. Equal numbers stand for equal options.
struct Scopes {
  std::vector<std::pair<unsigned long, int64_t>> threads;  // the main thread, then those with an open block
  int64_t workers = 0, backward = 0;                       // for any other thread: outside a backward pass, and in one
  int64_t first_current_node = -1;  // the main thread's nodes from this one on were recorded under its present blocks
};

// The Front of one operator at one dispatch key, for as long as the result lives.
std::shared_ptr<void> register_front(const std::string& name, const std::string& overload, const std::string& key_name,
                                     int64_t site, uint64_t scalar_mask, const c10::SafeKernelFunction& pytorch);

// The number of the options under which this thread's call at `site` missed, or -1 if there is no such call.
int64_t pending_options(int64_t site);

// Keeps a Replay for the pending call, unless the switches, the options or the plans have changed since it missed.
void install(Replay replay, size_t capacity);

void bypass(bool on);  // for this thread
void publish(Scopes scopes);
void forget();
size_t size();
Counts take_counts();

}  // namespace tridnn
