// What the bridge needs of Kompute: buffers, pipelines and command buffers. Only kompute_adapter.cpp includes Kompute.
#pragma once
#include <memory>
#include <optional>

#include "per_thread.hpp"
#include "vulkan_host.hpp"

namespace pumice {

// Kompute ignores most results, and gets them through noexcept functions, so nothing can be thrown at the call itself.
// The first failure on a thread is kept here. Until it is cleared, calls that would use the missing object do nothing.
extern thread_local std::optional<Failure>& deferred;

// Wraps entries of vulkan.hpp's dispatcher, which Kompute calls too, to add what Kompute lacks without patching it.
void adaptDispatcher();

// Kompute's objects hold the device's handles through shared pointers.
struct Handles {
    std::shared_ptr<vk::PhysicalDevice> physical;
    std::shared_ptr<vk::Device> device;
    std::shared_ptr<vk::Queue> queue;
    uint32_t family;
};

// In each of the following, `owner` is the Kompute object, which frees the Vulkan objects when it is destroyed.

struct Block {
    std::shared_ptr<void> owner;
    vk::Buffer buffer;
    void* mapping = nullptr;  // if the host can reach the memory
    bool isCached = false;    // Otherwise the host reads it many times more slowly than it writes.
};
// SHARED is device memory that is also mapped, if the device has such memory in its main heap.
enum Placement : uint32_t { DEVICE, HOST, SHARED };
// Queues of `otherFamily` may use the block too.
Block makeBlock(const Handles& handles, uint32_t otherFamily, uint32_t bytes, Placement placement);

struct PipelineSettings {
    vk::PipelineLayout layout;
    vk::PipelineCache cache;
    uint32_t subgroupSize;  // 0 for any
};
struct CompiledPipeline {
    std::shared_ptr<void> owner;
    vk::Pipeline handle;
};
// Kompute builds no pipeline without a block to bind, so this takes one, which is never used.
CompiledPipeline compile(const Handles& handles, const Block& placeholder, std::vector<uint32_t> spirv,
                         const PipelineSettings& settings);

// A command buffer that can be recorded again and again.
class Commands {
    std::shared_ptr<void> owner;

   public:
    explicit Commands(const Handles& handles);
    vk::CommandBuffer begin();
    void end();
};

}  // namespace pumice
