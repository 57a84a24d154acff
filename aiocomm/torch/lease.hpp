// A quicker form of the engine's loan (_engine/buffers/loan.pxi), for tensors in ordinary memory.
//
// The engine needs some 25 calls through torch's Python bindings to view a tensor, and they take
// longer than a small collective. A lease and a loan of one storage may overlap in any order.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

namespace {

// Keeps a storage's memory in place, whatever is done to the storage. The GIL guards it.
class Lease {
 public:
  // Anything else is left to the engine. That includes a storage which the engine has on loan.
  static bool suits(const at::Tensor& tensor) {
    if (!tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.is_nested() ||
        tensor.is_conj() || tensor.is_neg() || tensor.unsafeGetTensorImpl()->is_python_dispatch() ||
        !tensor.has_storage() || tensor.numel() == 0) {
      return false;
    }
    const c10::DataPtr& memory = tensor.storage().data_ptr();
    auto deleter = memory.get_deleter();
    return memory.get() &&
           (deleter == let_go || deleter == c10::GetDefaultCPUAllocator()->raw_deleter());
  }

  explicit Lease(const at::Tensor& tensor)
      : storage_(tensor.storage()), allocator_(storage_.allocator()) {
    const c10::DataPtr& memory = storage_.data_ptr();
    if (memory.get_deleter() == let_go) {
      owner_ = Shared::reclaim_copy(static_cast<Owner*>(memory.get_context()));
      return;
    }
    owner_ = c10::make_intrusive<Owner>();
    owner_->memory =
        storage_.set_data_ptr({memory.get(), Shared(owner_).release(), let_go, memory.device()});
  }

  Lease(const Lease&) = delete;

  ~Lease() {
    if (storage_.data_ptr().get_context() != owner_.get()) {
      if (!storage_.allocator()) {
        // `share_memory_` leaves it resizable with no allocator, and torch would crash at a resize.
        storage_.unsafeGetStorageImpl()->set_allocator(allocator_);
      }
    } else if (owner_.use_count() == 2) {  // Only the storage and this lease are left.
      storage_.set_data_ptr_noswap(std::move(owner_->memory));
    }
  }

  // Where the storage lies now.
  size_t data_ptr() const { return reinterpret_cast<size_t>(storage_.data()); }

 private:
  struct Owner : c10::intrusive_ptr_target {
    c10::DataPtr memory;
  };
  using Shared = c10::intrusive_ptr<Owner>;

  static void let_go(void* owner) { Shared::reclaim(static_cast<Owner*>(owner)); }

  c10::Storage storage_;
  c10::Allocator* allocator_;
  Shared owner_;
};

}  // namespace
