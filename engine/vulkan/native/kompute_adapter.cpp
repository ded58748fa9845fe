#include "kompute_adapter.hpp"

#include <algorithm>
#include <cstdlib>

#include "kompute/Sequence.hpp"

namespace pumice {

thread_local std::optional<Failure>& deferred = perThread<std::optional<Failure>>();

namespace {

vk::detail::DispatchLoaderDynamic real;  // the driver's own functions

// What this thread's next vkCreateComputePipelines must use, and the pipeline that it made.
thread_local PipelineSettings pipelineSettings;
thread_local vk::Pipeline pipelineMade;

// What the Kompute object that this thread is constructing has made. It leaks these if its constructor throws.
thread_local struct {
    vk::Buffer buffer;
    vk::DeviceMemory memory;
    uint32_t memoryType;
} unowned;

// Kompute takes the first memory type that would do. It is shown only these, a bit for each, if any of them would.
thread_local uint32_t preferredTypes;
thread_local uint32_t families[2];  // whose queues will use the next buffer

using Property = vk::MemoryPropertyFlagBits;

uint32_t typesFor(const vk::PhysicalDeviceMemoryProperties& memory, Placement placement) {
    auto first = memory.memoryTypes.begin(), last = first + memory.memoryTypeCount;
    auto main = std::find_if(first, last, [](auto& type) { return bool(type.propertyFlags & Property::eDeviceLocal); });
    auto wanted = Property::eHostCoherent | (placement == HOST ? Property::eHostCached : Property::eDeviceLocal);
    uint32_t types = 0;
    for (auto type = first; placement != DEVICE && type != last; type++)
        if ((type->propertyFlags & wanted) == wanted && (placement == HOST || type->heapIndex == main->heapIndex))
            types |= 1u << (type - first);
    return types;
}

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

Block makeBlock(const Handles& handles, uint32_t otherFamily, uint32_t bytes, Placement placement) {
    using T = kp::Tensor;
    families[0] = handles.family, families[1] = otherFamily;
    auto memory = handles.physical->getMemoryProperties();
    preferredTypes = typesFor(memory, placement);
    bool host = placement == HOST;
    std::unique_ptr<void, decltype(&std::free)> initial(std::calloc(host ? bytes : 1, 1), std::free);
    if (!initial) throw std::bad_alloc();
    auto type = host ? T::TensorTypes::eHost : T::TensorTypes::eStorage;
    auto tensor = construct<T>(handles, initial.get(), bytes, 1, T::TensorDataTypes::eBool, type);
    void* mapping = host ? tensor->rawData() : nullptr;
    if (placement == SHARED && preferredTypes >> unowned.memoryType & 1)  // Freeing the memory unmaps it.
        mapping = handles.device->mapMemory(unowned.memory, 0, VK_WHOLE_SIZE);
    bool isCached = bool(memory.memoryTypes[unowned.memoryType].propertyFlags & Property::eHostCached);
    return {tensor, tensor->constructDescriptorBufferInfo().buffer, mapping, isCached};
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
        if (needs->memoryTypeBits & preferredTypes) needs->memoryTypeBits &= preferredTypes;
    };
    // Kompute destroys the pool next, which frees its command buffers too.
    d.vkFreeCommandBuffers = [](VkDevice, VkCommandPool, uint32_t, const VkCommandBuffer*) {};
    // Kompute flushes in a destructor, where a failure would end the process; the memory is coherent anyway.
    d.vkFlushMappedMemoryRanges = [](VkDevice, uint32_t, const VkMappedMemoryRange*) { return VK_SUCCESS; };
    d.vkCreateBuffer = [](VkDevice device, const VkBufferCreateInfo* given, auto allocator, VkBuffer* buffer) {
        auto info = *given;
        info.usage |= VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
        if (families[0] != families[1]) {
            info.sharingMode = VK_SHARING_MODE_CONCURRENT;
            info.queueFamilyIndexCount = 2, info.pQueueFamilyIndices = families;
        }
        auto result = defer("vkCreateBuffer", real.vkCreateBuffer, device, &info, allocator, buffer);
        unowned.buffer = *buffer = result ? VK_NULL_HANDLE : *buffer;
        return result;
    };
    d.vkAllocateMemory = [](VkDevice device, const VkMemoryAllocateInfo* info, auto allocator, VkDeviceMemory* memory) {
        auto result = defer("vkAllocateMemory", real.vkAllocateMemory, device, info, allocator, memory);
        unowned.memory = *memory = result ? VK_NULL_HANDLE : *memory;
        unowned.memoryType = info->memoryTypeIndex;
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
