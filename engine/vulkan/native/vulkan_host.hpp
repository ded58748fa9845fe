// The process's Vulkan instance and its devices.
#pragma once
#include <stdexcept>
#include <string>
#include <vector>
#include <vulkan/vulkan.hpp>

namespace pumice {

struct Failure : std::runtime_error {
    VkResult result;
    Failure(VkResult result, const std::string& call)
        : std::runtime_error(call + " returned " + vk::to_string(vk::Result(result))), result(result) {}
};

// Throws a Failure for an error code.
VkResult check(VkResult result, const char* call);

// Makes the instance, and returns its devices as JSON. If there are none, it may be called again with another loader.
std::string start(PFN_vkGetInstanceProcAddr loader, bool validate);

// Each cooperative matrix of a subgroup, as JSON: the VkComponentTypeKHR of its operands and of its sums, then M, N
// and K. The device must list the extension.
std::string fragments(uint32_t index);

// Opens one of those devices with every feature that its description lists.
struct OpenDevice {
    vk::PhysicalDevice physical;
    vk::Device device;
    uint32_t family, transferFamily, timestampBits;  // The families are the same if none is for transfers alone.
};
OpenDevice openDevice(uint32_t index);

// Returns and forgets what the validation layer has said.
std::string takeMessages();

}  // namespace pumice
