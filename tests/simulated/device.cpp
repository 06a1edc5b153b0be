// SPDX-License-Identifier: Apache-2.0

// DeepSpeed Team

// Devices in host memory. The CPU's kernels compute the values, but a tensor's place counts as it does on CUDA.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>

namespace {
using namespace at;
template <class T>
using Maybe = std::optional<T>;

constexpr DeviceIndex kDeviceCount = 8;
// As on CUDA, each thread starts on device 0.
thread_local DeviceIndex current_index = 0;

Device current() { return Device(kPrivateUse1, current_index); }

struct DeviceAllocator : c10::Allocator {
    DataPtr allocate(size_t bytes) override
    {
        void* data = c10::alloc_cpu(bytes);
        // NaN in each float type, so that a read of memory that nobody wrote shows in the result.
        if (bytes) std::memset(data, 0xFF, bytes);
        return {data, data, &c10::free_cpu, current()};
    }
    DeleterFnPtr raw_deleter() const override { return &c10::free_cpu; }
    void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} allocator;

// All work is done when its call returns, so streams and events have nothing to wait for.
struct Guard : c10::impl::DeviceGuardImplInterface {
    DeviceType type() const override { return kPrivateUse1; }
    DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
    Device getDevice() const override { return current(); }
    void uncheckedSetDevice(Device device) const noexcept override
    {
        if (device.has_index()) current_index = device.index();
    }
    void setDevice(Device device) const override
    {
        TORCH_CHECK(device.index() < kDeviceCount, "There is no simulated device ", int(device.index()));
        uncheckedSetDevice(device);
    }
    Device exchangeDevice(Device device) const override
    {
        Device before = current();
        setDevice(device);
        return before;
    }
    c10::Stream getStream(Device device) const noexcept override
    {
        return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : current());
    }
    c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
    c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
    c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
    bool queryStream(const c10::Stream&) const override { return true; }
    bool queryEvent(void*) const override { return true; }
    void record(void**, const c10::Stream&, const DeviceIndex, const c10::EventFlag) const override {}
    void block(void*, const c10::Stream&) const override {}
    void synchronizeStream(const c10::Stream&) const override {}
    void synchronizeEvent(void*) const override {}
    void synchronizeDevice(const DeviceIndex) const override {}
};

void reallocate(const Storage& storage, size_t bytes)
{
    c10::DeviceGuard guard(storage.device());
    DataPtr fresh = allocator.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(fresh.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(bytes);
}

struct Hooks : PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    bool isPinnedPtr(const void*) const override { return false; }
    Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(kCPU); }
    void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override { reallocate(storage, bytes); }
};

// The same memory as a CPU tensor.
Tensor on_host(const Tensor& tensor)
{
    if (tensor.is_cpu()) return tensor;
    Tensor alias = at::from_blob(
        tensor.data_ptr(), tensor.sizes(), tensor.strides(), [tensor](void*) {}, tensor.options().device(kCPU));
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
}

const DispatchKeySet kKeys(DispatchKey::PrivateUse1);

Tensor make_empty(IntArrayRef size, Maybe<ScalarType> dtype, Maybe<Layout>, Maybe<Device> device, Maybe<bool> pin,
                  Maybe<MemoryFormat> format)
{
    TORCH_CHECK(!pin.value_or(false), "Only a tensor on the cpu can be pinned");
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor make_strided(IntArrayRef size, IntArrayRef stride, Maybe<ScalarType> dtype, Maybe<Layout>,
                    Maybe<Device> device, Maybe<bool> pin)
{
    TORCH_CHECK(!pin.value_or(false), "Only a tensor on the cpu can be pinned");
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

void fit_storage(const Tensor& tensor)
{
    size_t bytes = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    if (bytes > tensor.storage().nbytes()) reallocate(tensor.storage(), bytes);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, Maybe<MemoryFormat>)
{
    if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    fit_storage(tensor);
    return tensor;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool)
{
    if (to.numel()) on_host(to).copy_(on_host(from));
    return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) { return copy_from(from, to.resize_(from.sizes()), false); }

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride)
{
    auto* impl = tensor.unsafeGetTensorImpl();
    impl->set_storage_keep_dtype(std::move(storage));
    impl->set_storage_offset(offset);
    stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
    fit_storage(tensor);
    return tensor;
}

Scalar item(const Tensor& tensor) { return on_host(tensor).item(); }
void record_stream(Tensor&, c10::Stream) {}
// Lets `param.data = ...` move a parameter between the host and a device.
bool may_swap_data(const Tensor& one, const Tensor& other) { return !one.is_meta() && !other.is_meta(); }

void check_places(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> arguments)
{
    Maybe<Device> first;
    for (size_t i = 0; i < arguments.size(); i++) {
        const auto& formal = schema.arguments()[i];
        TORCH_CHECK(!arguments[i].isGenerator(), schema.name(), " on a device got a generator of the cpu");
        // Indices come as a list of optional tensors, and may be on the host.
        std::vector<Tensor> tensors;
        if (arguments[i].isTensor()) tensors = {arguments[i].toTensor()};
        if (arguments[i].isTensorList()) tensors = arguments[i].toTensorVector();
        bool written = formal.alias_info() && formal.alias_info()->isWrite();
        for (const Tensor& tensor : tensors) {
            if (!tensor.defined() || (tensor.is_cpu() && !written && tensor.dim() == 0)) continue;
            if (!first) first = tensor.device();
            TORCH_CHECK(!tensor.is_cpu() && tensor.device() == *first, "Expected all tensors to be on the same device",
                        ", but ", schema.name(), " got '", formal.name(), "' on ", tensor.device());
        }
    }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack)
{
    check_places(op.schema(), torch::jit::last(*stack, op.schema().arguments().size()));
    at::native::cpu_fallback(op, stack);
}

const bool hooks_are_set = (RegisterPrivateUse1HooksInterface(new Hooks), true);
}  // namespace

REGISTER_ALLOCATOR(kPrivateUse1, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(simulated, m)
{
    m.def("on_host(Tensor tensor) -> Tensor", on_host);
    m.def("get_index() -> int", []() -> int64_t { return current_index; });
    m.def("set_index(int index) -> ()", [](int64_t index) { Guard().setDevice(Device(kPrivateUse1, index)); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { m.impl("_has_compatible_shallow_copy_type", may_swap_data); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m)
{
    m.impl("empty.memory_format", make_empty);
    m.impl("empty_strided", make_strided);
    m.impl("resize_", resize);
    m.impl("_copy_from", copy_from);
    m.impl("_copy_from_and_resize", resize_and_copy);
    m.impl("_local_scalar_dense", item);
    m.impl("record_stream", record_stream);
    m.impl("_has_compatible_shallow_copy_type", may_swap_data);
    // The fallback works on copies, so it cannot make views.
    m.impl("as_strided", at::native::as_strided_tensorimpl);
    m.impl("view", at::native::view);
    m.impl("view_as_real", at::native::view_as_real);
    m.impl("view_as_complex", at::native::view_as_complex);
    m.impl("_reshape_alias", at::native::_reshape_alias);
    m.impl("unfold", at::native::unfold);
    m.impl("set_.source_Storage_storage_offset", set_storage);
    m.impl("set_.source_Tensor", at::native::set_tensor_);
    m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
}

// copy_from honours these bits itself. Their fallbacks would resolve them with another copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
