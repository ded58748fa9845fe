#include "kompute_adapter.hpp"

#include <algorithm>
#include <cstdlib>

#include "kompute/Sequence.hpp"

namespace pumice {

thread_local std::optional<Failure> deferred;

namespace {

vk::detail::DispatchLoaderDynamic real;  // the driver's own functions

// What this thread's next vkCreateComputePipelines must use, and the pipeline that it made.
thread_local PipelineSettings pipelineSettings;
thread_local vk::Pipeline pipelineMade;

// What the Kompute object that this thread is constructing has made. It leaks these if its constructor throws.
thread_local struct {
    vk::Buffer buffer;
    vk::DeviceMemory memory;
} unowned;

template <typename Call, typename... Arguments>
VkResult defer(const char* name, Call call, Arguments... arguments) {
    if (deferred) return deferred->result;
    VkResult result = call(arguments...);
    if (result < 0) deferred.emplace(result, name);
    return result;
}

template <typename T, typename... Arguments>
std::shared_ptr<T> construct(const Handles& handles, Arguments... arguments) {
    std::shared_ptr<T> made;
    try {
        unowned = {};
        made = std::make_shared<T>(handles.physical, handles.device, arguments...);
    } catch (...) {
        handles.device->destroy(unowned.buffer), handles.device->free(unowned.memory);
        throw;
    }
    return deferred ? throw *deferred : made;
}

// A kp::Sequence shows its command buffer only to an operation, so this operation just keeps the handle.
struct KeepHandle : kp::OpBase {
    vk::CommandBuffer commands;
    void record(const vk::CommandBuffer& given) override { commands = given; }
    void preEval(const vk::CommandBuffer&) override {}
    void postEval(const vk::CommandBuffer&) override {}
};

}  // namespace

Block makeBlock(const Handles& handles, uint32_t bytes, bool host) {
    using T = kp::Tensor;
    std::unique_ptr<void, decltype(&std::free)> initial(std::calloc(host ? bytes : 1, 1), std::free);
    if (!initial) throw std::bad_alloc();
    auto type = host ? T::TensorTypes::eHost : T::TensorTypes::eStorage;
    auto tensor = construct<T>(handles, initial.get(), bytes, 1, T::TensorDataTypes::eBool, type);
    return {tensor, tensor->constructDescriptorBufferInfo().buffer, host ? tensor->rawData() : nullptr};
}

CompiledPipeline compile(const Handles& handles, const Block& placeholder, std::vector<uint32_t> spirv,
                         const PipelineSettings& settings) {
    pipelineSettings = settings;
    // It is built in two steps, so that its destructor frees whatever a failed build leaves behind.
    auto algorithm = std::make_shared<kp::Algorithm>(handles.device);
    algorithm->rebuild({std::static_pointer_cast<kp::Tensor>(placeholder.owner)}, spirv);
    return {algorithm, pipelineMade};
}

Commands::Commands(const Handles& handles) : owner(construct<kp::Sequence>(handles, handles.queue, handles.family)) {}

vk::CommandBuffer Commands::begin() {
    auto operation = std::make_shared<KeepHandle>();
    static_cast<kp::Sequence*>(owner.get())->record(operation);
    return operation->commands;
}

// Clearing a sequence ends its command buffer and drops its operations. The recorded commands stay.
void Commands::end() { static_cast<kp::Sequence*>(owner.get())->clear(); }

void adaptDispatcher() {
    auto& d = VULKAN_HPP_DEFAULT_DISPATCHER;
    real = d;
#define DEFER(call) d.call = [](auto... arguments) { return defer(#call, real.call, arguments...); }
    DEFER(vkBindBufferMemory), DEFER(vkMapMemory), DEFER(vkAllocateCommandBuffers), DEFER(vkAllocateDescriptorSets);
    DEFER(vkCreateDescriptorPool), DEFER(vkCreateDescriptorSetLayout), DEFER(vkCreatePipelineLayout);
    DEFER(vkCreatePipelineCache), DEFER(vkCreateShaderModule);
#undef DEFER
    d.vkUpdateDescriptorSets = [](auto... arguments) { deferred ? void() : real.vkUpdateDescriptorSets(arguments...); };
    d.vkGetBufferMemoryRequirements = [](VkDevice device, VkBuffer buffer, VkMemoryRequirements* needs) {
        deferred ? void(*needs = {0, 1, ~0u}) : real.vkGetBufferMemoryRequirements(device, buffer, needs);
    };
    // Kompute destroys the pool next, which frees its command buffers too.
    d.vkFreeCommandBuffers = [](VkDevice, VkCommandPool, uint32_t, const VkCommandBuffer*) {};
    // Kompute flushes in a destructor, where a failure would end the process; the memory is coherent anyway.
    d.vkFlushMappedMemoryRanges = [](VkDevice, uint32_t, const VkMappedMemoryRange*) { return VK_SUCCESS; };
    d.vkCreateBuffer = [](VkDevice device, const VkBufferCreateInfo* given, auto allocator, VkBuffer* buffer) {
        auto info = *given;
        info.usage |= VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
        auto result = defer("vkCreateBuffer", real.vkCreateBuffer, device, &info, allocator, buffer);
        unowned.buffer = *buffer = result ? VK_NULL_HANDLE : *buffer;
        return result;
    };
    d.vkAllocateMemory = [](VkDevice device, const VkMemoryAllocateInfo* info, auto allocator, VkDeviceMemory* memory) {
        auto result = defer("vkAllocateMemory", real.vkAllocateMemory, device, info, allocator, memory);
        unowned.memory = *memory = result ? VK_NULL_HANDLE : *memory;
        return result;
    };
    d.vkCreateCommandPool = [](VkDevice device, const VkCommandPoolCreateInfo* given, auto allocator, VkCommandPool* pool) {
        auto info = *given;
        info.flags |= VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT;
        return defer("vkCreateCommandPool", real.vkCreateCommandPool, device, &info, allocator, pool);
    };
    // A captured graph may be submitted again while it runs.
    d.vkBeginCommandBuffer = [](VkCommandBuffer commands, const VkCommandBufferBeginInfo* given) {
        auto info = *given;
        info.flags |= VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT;
        return real.vkBeginCommandBuffer(commands, &info);
    };
    // Kompute takes the first host-visible type, and reading uncached memory is many times too slow.
    d.vkGetPhysicalDeviceMemoryProperties = [](VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties* memory) {
        real.vkGetPhysicalDeviceMemoryProperties(device, memory);
        const auto wanted = VK_MEMORY_PROPERTY_HOST_CACHED_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
        auto cached = [=](const VkMemoryType& type) { return (type.propertyFlags & wanted) == uint32_t(wanted); };
        auto first = memory->memoryTypes, last = first + memory->memoryTypeCount;
        if (std::none_of(first, last, cached)) return;
        for (auto type = first; type != last; type++)
            if (!cached(*type)) type->propertyFlags &= ~VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT;
    };
    d.vkCreateComputePipelines = [](VkDevice device, VkPipelineCache, uint32_t, const VkComputePipelineCreateInfo* given,
                                    auto allocator, VkPipeline* pipeline) {
        auto info = *given;
        vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo size(pipelineSettings.subgroupSize);
        info.layout = pipelineSettings.layout;
        if (size.requiredSubgroupSize) {
            info.stage.pNext = &size;
            info.stage.flags |= VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
        }
        auto result = defer("vkCreateComputePipelines", real.vkCreateComputePipelines, device, pipelineSettings.cache,
                            1u, &info, allocator, pipeline);
        pipelineMade = *pipeline;
        return result;
    };
}

}  // namespace pumice
