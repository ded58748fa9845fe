// A stand-in for the Vulkan loader that passes every call on to the real one, and fails those that a test asks for.
// Each call that it wraps takes at most six integers or pointers, so one signature serves them all.
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <thread>
#include <utility>

namespace {

using Word = uint64_t;
using Call = int (*)(Word, Word, Word, Word, Word, Word);
using Lookup = Call (*)(void*, const char*);

constexpr const char* NAMES[] = {
    "vkWaitForFences",         "vkDeviceWaitIdle",         "vkAllocateCommandBuffers", "vkAllocateDescriptorSets",
    "vkAllocateMemory",        "vkBeginCommandBuffer",     "vkBindBufferMemory",       "vkCreateBuffer",
    "vkCreateCommandPool",     "vkCreateComputePipelines", "vkCreateDescriptorPool",   "vkCreateDescriptorSetLayout",
    "vkCreateDevice",          "vkCreateFence",            "vkCreateInstance",         "vkCreatePipelineCache",
    "vkCreatePipelineLayout",  "vkCreateQueryPool",        "vkCreateShaderModule",     "vkEndCommandBuffer",
    "vkGetFenceStatus",        "vkGetPipelineCacheData",   "vkMapMemory",              "vkQueueSubmit",
    "vkResetFences",           "vkEnumeratePhysicalDevices", "vkEnumerateDeviceExtensionProperties",
    "vkEnumerateInstanceExtensionProperties",
};
constexpr size_t COUNT = std::size(NAMES), WAIT = 0, IDLE = 1;
constexpr int TIMEOUT = 2;

struct Entry {
    Call real;
    std::atomic<long> calls;
    long first, last;  // the calls that fail
    int result;
} entries[COUNT];
Lookup realLookup;

template <size_t i>
int wrapper(Word a, Word b, Word c, Word d, Word e, Word f) {
    auto& entry = entries[i];
    long call = entry.calls++;
    if (call < entry.first || call >= entry.last) return entry.real(a, b, c, d, e, f);
    if (i == IDLE) entry.real(a, b, c, d, e, f);  // a device that is really lost has stopped working
    if (i == WAIT && entry.result == TIMEOUT) std::this_thread::sleep_for(std::chrono::nanoseconds(e));
    return entry.result;
}

template <size_t... i>
constexpr std::array<Call, COUNT> all(std::index_sequence<i...>) {
    return {wrapper<i>...};
}

}  // namespace

extern "C" {

bool shim_open(const char* loader) {
    void* library = dlopen(loader, RTLD_NOW);
    return library && (realLookup = reinterpret_cast<Lookup>(dlsym(library, "vkGetInstanceProcAddr")));
}

const char* shim_name(int i) { return size_t(i) < COUNT ? NAMES[i] : nullptr; }

long shim_calls(int i) { return entries[i].calls; }

// After `skip` more calls, `count` calls give `result`.
void shim_fail(int i, long skip, long count, int result) {
    entries[i].result = result, entries[i].first = entries[i].calls + skip, entries[i].last = entries[i].first + count;
}

Call vkGetInstanceProcAddr(void* instance, const char* name) {
    Call real = realLookup(instance, name);
    for (size_t i = 0; i < COUNT; i++)
        if (real && !std::strcmp(name, NAMES[i])) return entries[i].real = real, all(std::make_index_sequence<COUNT>())[i];
    return real;
}
}
