// The process's Vulkan instance, and the wrappers that mend Kompute's core from outside.
#pragma once
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kompute/Sequence.hpp"

namespace pumice {

struct Failure : std::runtime_error {
    VkResult result;
    Failure(VkResult result, const std::string& call)
        : std::runtime_error(call + " returned " + vk::to_string(vk::Result(result))), result(result) {}
};

// Throws a Failure for an error code.
VkResult check(VkResult result, const char* call);

// Kompute ignores most results, and gets them through noexcept functions, so nothing can be thrown at the call. The
// first failure on a thread is kept here, and until it is cleared the calls that would use its object do nothing.
extern thread_local std::optional<Failure> deferred;

// What Kompute's next vkCreateComputePipelines on this thread must use, and the pipeline that it made.
struct PipelineRequest {
    vk::PipelineLayout layout;
    vk::PipelineCache cache;
    uint32_t subgroupSize;
    vk::Pipeline made;
};
extern thread_local PipelineRequest* pipelineRequest;

// What the Kompute object under construction on this thread has made: ours to destroy if its constructor throws.
struct Unowned {
    vk::Buffer buffer;
    vk::DeviceMemory memory;
};
extern thread_local Unowned unowned;

// Opens the loader and makes the instance. Returns the devices as JSON; with none, it may be called again.
std::string start(const char* loader, bool validate);

// Opens one of those devices with every feature that its description lists.
struct OpenDevice {
    vk::PhysicalDevice physical;
    vk::Device device;
    uint32_t family;
};
OpenDevice openDevice(uint32_t index);

// Returns and forgets what the validation layer has said.
std::string takeMessages();

}  // namespace pumice
