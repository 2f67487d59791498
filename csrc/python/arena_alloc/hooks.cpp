// The hooks that put ArenaAllocator in front of torch's and NumPy's allocators. A worker installs
// one only after it has sent a batch that would have gained from it.
#include "os/plt_hook.h"
#include "os/system.h"
#include "python/arena_alloc/arena_allocator.h"
#include "python/torch_names.h"

// Memory handlers date from NumPy 1.22, so the module runs on any NumPy since.
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

namespace shmloader {
namespace {

ArenaAllocator& arena() { return ArenaAllocator::instance(); }

// glibc's threshold for mapping new pages adapts to the program, up to 32 MiB with its own
// overhead. So a larger request is all zeros, and a collate that pads into torch.empty() may depend
// on that.
void* allocate_as_malloc(std::size_t size) {
  constexpr std::size_t kAlwaysNewPages = (32 * 1024 - 8) * KiB;
  void* const block = arena().allocate(size);
  return block && size >= kAlwaysNewPages ? std::memset(block, 0, size) : block;
}

// torch's allocator interface takes C++ objects, whose layout changes with its version. So we hook
// the two plain functions that its CPU allocator calls through the dynamic linker.
constexpr char kC10[] = "libc10.so";
constexpr char kAllocCpu[] = "_ZN3c109alloc_cpuEm";  // void* c10::alloc_cpu(size_t)
constexpr char kFreeCpu[] = "_ZN3c108free_cpuEPv";   // void c10::free_cpu(void*)
void* (*alloc_cpu)(std::size_t);
void (*free_cpu)(void*);
thread_local bool freed_through_us = false;

void* tensor_allocate(std::size_t size) {
  void* const block = allocate_as_malloc(size);
  return block ? block : alloc_cpu(size);
}

void tensor_free(void* data) {
  if (!arena().release(data)) free_cpu(data);
}

void probing_free(void* data) {
  freed_through_us = true;
  free_cpu(data);
}

bool install_torch_hooks() {
  const Torch& t = torch();  // Importing torch loads libc10.
  alloc_cpu = reinterpret_cast<decltype(alloc_cpu)>(find_symbol(kC10, kAllocCpu));
  free_cpu = reinterpret_cast<decltype(free_cpu)>(find_symbol(kC10, kFreeCpu));
  const auto redirect = [](const char* symbol, auto* replacement) {
    return redirect_calls(kC10, symbol, reinterpret_cast<void*>(replacement));
  };
  if (!alloc_cpu || !free_cpu || !redirect(kFreeCpu, probing_free)) return false;
  // Free a storage as a test. If this build inlined free_cpu, an arena block would reach it.
  t.storage(1, py::arg("device") = "cpu");
  return freed_through_us && redirect(kFreeCpu, tensor_free) &&
         redirect(kAllocCpu, tensor_allocate);
}

const PyDataMemAllocator* numpys;  // NumPy's default allocator.

void* array_malloc(void*, std::size_t size) {
  void* const block = allocate_as_malloc(size);
  return block ? block : numpys->malloc(numpys->ctx, size);
}

void* array_calloc(void*, std::size_t count, std::size_t item_size) {
  if (std::uint64_t size = 0; add_product(size, count, item_size)) {
    if (void* const block = arena().allocate(size)) return std::memset(block, 0, size);
  }
  return numpys->calloc(numpys->ctx, count, item_size);
}

void* array_realloc(void*, void* data, std::size_t size) {
  const std::size_t old_size = arena().size_of(data);
  if (old_size == 0) return numpys->realloc(numpys->ctx, data, size);
  // We may not hold the GIL. NumPy's realloc works without it, but its malloc does not.
  void* const moved = numpys->realloc(numpys->ctx, nullptr, size);
  if (moved) {
    std::memcpy(moved, data, std::min(size, old_size));
    arena().release(data);
  }
  return moved;
}

void array_free(void*, void* data, std::size_t size) {
  if (!arena().release(data)) numpys->free(numpys->ctx, data, size);
}

// The handler serves the arrays that this thread makes. Each array remembers its own handler.
bool install_numpy_handler() {
  if (!kSystem.private_after_fork) return false;
  if (_import_array() < 0) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    PyErr_Clear();  // This NumPy has an ABI that our build does not know.
    return false;
  }
  const py::capsule current = checked(PyDataMem_GetHandler());
  if (current.ptr() != PyDataMem_DefaultHandler) return false;  // The user has set a handler.
  numpys = &current.get_pointer<PyDataMem_Handler>()->allocator;
  static PyDataMem_Handler ours{
      "shmloader", 1, {nullptr, array_malloc, array_calloc, array_realloc, array_free}};
  checked(PyDataMem_SetHandler(py::capsule(&ours, "mem_handler").ptr()));
  return true;
}

// A static initialiser would not do: it holds a lock, while `install` may release the GIL.
template <bool (*install)()>
bool once() {
  static bool tried = false, installed = false;
  if (!std::exchange(tried, true)) installed = install();
  return installed;
}

}  // namespace

bool hook_torch_allocator() { return once<install_torch_hooks>(); }
bool hook_numpy_allocator() { return once<install_numpy_handler>(); }

}  // namespace shmloader
