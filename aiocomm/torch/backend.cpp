// A c10d backend that hands every call to an `Operations` of operations.py.
//
// torch's dispatcher reaches only backends that are written in C++, and its C++ hooks read only
// futures that hold a list of tensors. compiled.py builds this layer.

#include <c10/util/ScopeExit.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include "lease.hpp"

namespace {

using c10::intrusive_ptr;
using c10::ivalue::Future;
using c10d::OpType;
using std::chrono::milliseconds;
using Tensor = at::Tensor;
using Tensors = std::vector<Tensor>;
using Lists = std::vector<Tensors>;
using Sizes = std::vector<int64_t>;
using Started = intrusive_ptr<c10d::Work>;
using Gil = py::gil_scoped_acquire;

// A name for the paths that every call takes. Python caches lookups only of interned ones.
#define INTERNED(text)                                               \
  [] {                                                               \
    static const py::handle name = PyUnicode_InternFromString(text); \
    return name;                                                     \
  }

// A Python object that any thread may drop.
struct Held {
  py::object object;

  ~Held() {
    if (object && Py_IsInitialized()) {
      Gil gil;
      object = py::object();
    }
    object.release();
  }
};

class Work : public c10d::Work {
 public:
  Work(int rank, OpType type, const char* title, const Tensors& inputs)
      : c10d::Work(rank, type, title, inputs) {}

  void adopt(py::object work) {
    ended_in_call_ =
        work.attr(INTERNED("is_over")()).cast<bool>() && work.attr(INTERNED("error")()).is_none();
    work_.object = std::move(work);
    is_profiled_ = bool(recordFunctionEndCallback_);
    if (is_profiled_) {
      getFuture();  // The profiler must hear when the work ends, even if nobody waits for it.
    }
  }

  bool wait(milliseconds timeout) override {
    if (!ended_in_call_) {
      Gil gil;
      ask<bool>("wait", timeout.count() ? py::cast(timeout) : py::none());
    }
    synchronize();
    return true;
  }

  bool isCompleted() override { return ask<bool>("is_completed"); }
  bool isSuccess() const override { return ask<bool>("is_success"); }
  int sourceRank() const override { return ask<int>("source_rank"); }
  Tensors result() override { return ask<Tensors>("result"); }

  std::exception_ptr exception() const override {
    try {
      if (!isSuccess()) {
        ask<bool>("wait");
      }
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  intrusive_ptr<Future> getFuture() override {
    Gil gil;
    if (future_) {
      return future_;
    }
    auto future = future_ = c10::make_intrusive<Future>(c10::ListType::ofTensors());
    auto self = intrusive_ptr<Work>::reclaim_copy(this);
    work_.object.attr("call_when_over")(
        py::cpp_function([self]() { self->complete(); }, py::call_guard<py::gil_scoped_release>()));
    return future;
  }

 private:
  template <typename Answer, typename... Arguments>
  Answer ask(const char* method, const Arguments&... arguments) const {
    Gil gil;
    auto afterwards = c10::make_scope_exit([this] { const_cast<Work*>(this)->tell_profiler(); });
    return work_.object.attr(method)(arguments...).template cast<Answer>();
  }

  // A caller that has seen the work end may stop the profiler, which frees the record that `finish`
  // writes to. So that cannot be left to the thread that completes futures.
  void tell_profiler() {
    if (is_profiled_ && work_.object.attr("is_over").cast<bool>()) {
      py::gil_scoped_release released;  // That thread may be in `finish` too, and need the GIL.
      finish();
    }
  }

  void complete() {
    Tensors outputs;
    std::exception_ptr error;
    try {
      outputs = result();
    } catch (const std::exception& raised) {
      // A Python error can be raised only once, and a future may be read many times.
      error = std::make_exception_ptr(c10::DistBackendError({}, raised.what()));
    }
    finish(error);
    if (error) {
      future_->setError(error);
    } else {
      future_->markCompleted(std::move(outputs));
    }
  }

  Held work_;
  bool ended_in_call_ = false;  // and well, so that waiting needs no GIL
  bool is_profiled_ = false;
  intrusive_ptr<Future> future_;
};

// The fields of `Terms` in operations.py, from any of torch's structures of options.
template <typename Options>
std::tuple<int, int64_t, bool, double> terms_of(const Options& options) {
  int op = 0;
  int64_t root = 0;
  if constexpr (requires { options.reduceOp; }) {
    op = options.reduceOp.op_;
  }
  if constexpr (requires { options.rootRank; }) {
    root = options.rootRank;
  }
  return {op, root, !options.asyncOp, options.timeout.count() / 1000.0};
}

class Backend : public c10d::Backend {
 public:
  explicit Backend(py::object operations)
      : c10d::Backend(operations.attr("rank").cast<int>(), operations.attr("size").cast<int>()) {
    operations_.object = std::move(operations);
  }

  const std::string getBackendName() const override { return "aiocomm"; }

#define RUN(type, title, inputs, method, ...) \
  return run(OpType::type, "aiocomm:" title, inputs, INTERNED(#method), __VA_ARGS__)

  Started allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    RUN(ALLREDUCE, "all_reduce", tensors, allreduce, tensors, terms_of(options));
  }

  Started allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  Started allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    RUN(COALESCED, "all_reduce", tensors, allreduce_coalesced, tensors, terms_of(options));
  }

  Started reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    RUN(REDUCE, "reduce", tensors, reduce, tensors, terms_of(options));
  }

  Started reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    RUN(REDUCE_SCATTER, "reduce_scatter", outputs, reduce_scatter, outputs, inputs,
        terms_of(options));
  }

  Started _reduce_scatter_base(Tensor& output, Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    RUN(_REDUCE_SCATTER_BASE, "reduce_scatter", {input}, reduce_scatter_single, output, input,
        terms_of(options));
  }

  Started reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    RUN(COALESCED, "reduce_scatter", inputs, reduce_scatter_single_coalesced, outputs, inputs,
        terms_of(options));
  }

  Started barrier(const c10d::BarrierOptions& options) override {
    RUN(BARRIER, "barrier", {}, barrier, terms_of(options));
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool) override {
    barrier(options)->wait();
  }

  Started broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    RUN(BROADCAST, "broadcast", tensors, broadcast, tensors, terms_of(options));
  }

  Started allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    RUN(ALLGATHER, "all_gather", inputs, allgather, outputs, inputs, terms_of(options));
  }

  Started allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    RUN(ALLGATHER_COALESCED, "all_gather", inputs, allgather_coalesced, outputs, inputs,
        terms_of(options));
  }

  Started _allgather_base(Tensor& output, Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    RUN(_ALLGATHER_BASE, "all_gather", {input}, all_gather_single, output, input,
        terms_of(options));
  }

  Started allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    RUN(COALESCED, "all_gather", inputs, all_gather_single_coalesced, outputs, inputs,
        terms_of(options));
  }

  Started gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    RUN(GATHER, "gather", inputs, gather, outputs, inputs, terms_of(options));
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  Started gather_single(Tensor& output, Tensor& input,
                        const c10d::GatherOptions& options) override {
    RUN(GATHER, "gather", {input}, gather_single, output, input, terms_of(options));
  }
#endif

  Started scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    RUN(SCATTER, "scatter", outputs, scatter, outputs, inputs, terms_of(options));
  }

  Started alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    RUN(ALLTOALL, "all_to_all", inputs, alltoall, outputs, inputs, terms_of(options));
  }

  Started alltoall_base(Tensor& output, Tensor& input, Sizes& output_sizes, Sizes& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    RUN(ALLTOALL_BASE, "all_to_all", {input}, all_to_all_single, output, input, output_sizes,
        input_sizes, terms_of(options));
  }

  Started send(Tensors& tensors, int destination, int tag) override {
    RUN(SEND, "send", tensors, send, tensors, destination, tag);
  }

  Started recv(Tensors& tensors, int source, int tag) override {
    RUN(RECV, "recv", tensors, recv, tensors, source, tag);
  }

  Started recvAnysource(Tensors& tensors, int tag) override {
    RUN(RECVANYSOURCE, "recvAnySource", tensors, recv_anysource, tensors, tag);
  }

  bool supportsSplitting() const override { return true; }

  intrusive_ptr<Options> getBackendOptions() override {
    Gil gil;
    auto timeout = operations_.object.attr("timeout").cast<milliseconds>();
    return c10::make_intrusive<Options>("aiocomm", timeout);
  }

  intrusive_ptr<c10d::Backend> split(const intrusive_ptr<c10d::Store>& store,
                                     const std::vector<int>& ranks,
                                     const intrusive_ptr<Options>& options) override {
    Gil gil;
    py::object part = operations_.object.attr("split")(store, ranks, options->timeout);
    return part.is_none() ? intrusive_ptr<Backend>() : c10::make_intrusive<Backend>(part);
  }

  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return started_; }

  void setTimeout(milliseconds timeout) override { tell("set_timeout", timeout); }
  void shutdown() override { tell("shutdown"); }
  void abort() override { tell("abort"); }

 private:
  template <typename... Arguments>
  void tell(const char* method, const Arguments&... arguments) {
    Gil gil;
    operations_.object.attr(method)(arguments...);
  }

  template <typename... Arguments>
  Started run(OpType type, const char* title, const Tensors& inputs, py::handle (*method)(),
              const Arguments&... arguments) {
    auto work = c10::make_intrusive<Work>(rank_, type, title, inputs);
    Gil gil;
    started_++;
    work->adopt(operations_.object.attr(method())(arguments...));
    return work;
  }

  Held operations_;
  uint64_t started_ = 0;
};

// torch's own group would call itself "custom".
class Group : public c10d::ProcessGroup {
 public:
  Group(const intrusive_ptr<c10d::Store>& store, const intrusive_ptr<c10d::Backend>& backend)
      : c10d::ProcessGroup(store, backend->getRank(), backend->getSize()) {
    setDefaultBackend(BackendType::CUSTOM);
    setBackend(c10::DeviceType::CPU, BackendType::CUSTOM, backend);
  }

  const std::string getBackendName() const override { return "aiocomm"; }

  uint64_t getSequenceNumberForGroup() override {
    return getDefaultBackend()->getSequenceNumberForGroup();
  }
};

// What the engine's `from_tensor` expects of its `lend`.
py::object lend(const Tensor& tensor) {
  if (!Lease::suits(tensor)) {
    return py::none();
  }
  int64_t itemsize = tensor.element_size();
  py::tuple shape(tensor.dim()), strides(tensor.dim());
  for (int64_t axis = 0; axis < tensor.dim(); axis++) {
    PyTuple_SET_ITEM(shape.ptr(), axis, py::int_(tensor.size(axis)).release().ptr());
    PyTuple_SET_ITEM(strides.ptr(), axis, py::int_(tensor.stride(axis) * itemsize).release().ptr());
  }
  auto lease = std::make_unique<Lease>(tensor);
  size_t address = lease->data_ptr();
  return py::make_tuple(std::move(lease), address, tensor.storage().nbytes(), shape,
                        tensor.storage_offset() * itemsize, strides);
}

}  // namespace

PYBIND11_MODULE(aiocomm_c10d, module) {
  py::class_<Lease>(module, "Lease", py::module_local()).def("data_ptr", &Lease::data_ptr);
  module.def("lend", lend);
  module.def("make_backend", [](py::object operations) -> intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<Backend>(std::move(operations));
  });
  module.def("make_group",
             [](const intrusive_ptr<c10d::Store>& store,
                const intrusive_ptr<c10d::Backend>& backend) -> intrusive_ptr<c10d::ProcessGroup> {
               return c10::make_intrusive<Group>(store, backend);
             });
}
