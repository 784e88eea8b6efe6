// Gives torch's `hpu` device type a body. Its tensors live in host memory, and an operator that has no
// kernel of its own here runs the CPU's kernel on the same bytes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/HPUHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

using namespace c10;
using at::Tensor;

namespace {

const Device kCard(DeviceType::HPU, 0);
const Device kHost(DeviceType::CPU);

struct CardMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* block = alloc_cpu(bytes);
    return DataPtr(block, block, &free_cpu, kCard);
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} card_memory;

// Each process has one card, and nothing on it is asynchronous.
struct CardGuard final : impl::NoOpDeviceGuardImpl<DeviceType::HPU> {
  Device getDevice() const override { return kCard; }
  Device exchangeDevice(Device) const override { return kCard; }
  void synchronizeDevice(const DeviceIndex) const override {}
};

// The same bytes under another device's name. The alias keeps their owner alive.
Storage alias(const Storage& owner, Device device) {
  auto release = [](void* kept) { delete static_cast<Storage*>(kept); };
  DataPtr bytes(owner.mutable_data(), new Storage(owner), release, device);
  return Storage(Storage::use_byte_size_t(), owner.nbytes(), std::move(bytes), GetAllocator(device.type()), true);
}

void take_layout(const Tensor& tensor, const Tensor& model) {
  TensorImpl* body = tensor.unsafeGetTensorImpl();
  if (tensor.storage().data() != model.storage().data()) {
    body->set_storage_keep_dtype(alias(model.storage(), tensor.device()));
  }
  body->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
}

Tensor alias(const Tensor& tensor, Device device) {
  if (tensor.device().type() == device.type()) return tensor;
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::HPU);
  Tensor twin = at::detail::make_tensor<TensorImpl>(alias(tensor.storage(), device), keys, tensor.dtype());
  take_layout(twin, tensor);
  return twin;
}

template <class Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t index = 0; index < items.size(); index++) items.set(index, map_tensors(items.get(index), change));
  return items;
}

// The arguments of one call, each with the alias that the CPU's kernel got for it.
class Loans {
 public:
  IValue lend(const IValue& argument) {
    if (argument.isDevice() && argument.toDevice().is_hpu()) return kHost;
    if (argument.isStorage()) return alias(argument.toStorage(), kHost);
    return map_tensors(argument, [this](const Tensor& tensor) {
      return tensor.is_hpu() ? loans_.emplace_back(Loan{tensor, alias(tensor, kHost)}).on_host : tensor;
    });
  }

  // A kernel may have resized its output.
  void settle() const {
    for (const Loan& loan : loans_) take_layout(loan.on_card, loan.on_host);
  }

  IValue take_back(const IValue& result) const {
    return map_tensors(result, [this](const Tensor& tensor) {
      for (const Loan& loan : loans_) {
        if (loan.on_host.is_same(tensor)) return loan.on_card;
      }
      return alias(tensor, kCard);
    });
  }

 private:
  struct Loan {
    Tensor on_card, on_host;
  };
  std::vector<Loan> loans_;
};

void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t base = stack->size() - op.schema().arguments().size();
  Loans loans;
  for (size_t slot = base; slot < stack->size(); slot++) (*stack)[slot] = loans.lend((*stack)[slot]);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  if (op.schema().is_mutable()) loans.settle();
  for (size_t slot = base; slot < stack->size(); slot++) (*stack)[slot] = loans.take_back((*stack)[slot]);
}

Tensor copy_between(const Tensor& source, const Tensor& target, bool /*non_blocking*/) {
  alias(target, kHost).copy_(alias(source, kHost));
  return target;
}

}  // namespace

REGISTER_ALLOCATOR(DeviceType::HPU, &card_memory)
C10_REGISTER_GUARD_IMPL(HPU, CardGuard);

namespace at {

struct HPUHooks final : HPUHooksInterface {
  explicit HPUHooks(HPUHooksArgs) {}
  void init() const override {}
  bool hasHPU() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetAllocator(DeviceType::CPU); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
};
REGISTER_HPU_HOOKS(HPUHooks);

}  // namespace at

TORCH_LIBRARY_IMPL(_, HPU, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, HPU, library) {
  library.impl("_copy_from", copy_between);
  // A view must share its base's storage object, which an alias would not.
  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
  // torch has kernels of these for every device, which would run before the fallback and then refuse this one.
  for (const char* name : {"convolution", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}
