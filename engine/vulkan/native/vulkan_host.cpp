#include "vulkan_host.hpp"

#include <algorithm>
#include <mutex>
#include <sstream>
#include <utility>

VULKAN_HPP_DEFAULT_DISPATCH_LOADER_DYNAMIC_STORAGE

namespace pumice {

thread_local PipelineRequest* pipelineRequest;
thread_local Unowned unowned;
thread_local std::optional<Failure> deferred;

VkResult check(VkResult result, const char* call) {
    if (result < 0) throw Failure(result, call);
    return result;
}

namespace {

vk::Instance instance;
vk::DebugUtilsMessengerEXT messenger;
std::vector<vk::PhysicalDevice> physicals;
vk::detail::DispatchLoaderDynamic real;
std::mutex messageLock;
std::string messages;

template <typename Call, typename... Arguments>
VkResult defer(const char* name, Call call, Arguments... arguments) {
    if (deferred) return deferred->result;
    VkResult result = call(arguments...);
    if (result < 0) deferred.emplace(result, name);
    return result;
}

void wrapDispatcher() {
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
    d.vkFreeCommandBuffers = [](VkDevice, VkCommandPool, uint32_t, const VkCommandBuffer*) {};  // the pool goes next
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
        vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo size(pipelineRequest->subgroupSize);
        info.layout = pipelineRequest->layout;
        if (size.requiredSubgroupSize) {
            info.stage.pNext = &size;
            info.stage.flags |= VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
        }
        auto result = defer("vkCreateComputePipelines", real.vkCreateComputePipelines, device, pipelineRequest->cache,
                            1u, &info, allocator, pipeline);
        pipelineRequest->made = *pipeline;
        return result;
    };
}

template <typename Properties>
bool lists(const std::vector<Properties>& extensions, const char* name) {
    return std::any_of(extensions.begin(), extensions.end(),
                       [&](auto& e) { return std::string(e.extensionName.data()) == name; });
}

// The optional features that kernels use, as far as one device has them, chained for vkCreateDevice.
struct Features {
    vk::PhysicalDeviceFeatures2 core;
    vk::PhysicalDevice16BitStorageFeatures storage16;
    vk::PhysicalDevice8BitStorageFeatures storage8;
    vk::PhysicalDeviceShaderFloat16Int8Features arithmetic;
    vk::PhysicalDeviceVulkanMemoryModelFeatures memoryModel;
    vk::PhysicalDeviceSubgroupSizeControlFeatures sizeControl;
    vk::PhysicalDeviceMaintenance4Features maintenance4;
    vk::PhysicalDeviceCooperativeMatrixFeaturesKHR matrices;
    std::vector<const char*> extensions;

    explicit Features(vk::PhysicalDevice physical) {
        auto available = physical.enumerateDeviceExtensionProperties();
        auto version = physical.getProperties().apiVersion;
        auto use = [&](const char* extension) {
            return lists(available, extension) && (extensions.push_back(extension), true);
        };
        auto chain = [&](auto& features) { features.pNext = std::exchange(core.pNext, &features); };
        chain(storage16);
        use("VK_KHR_portability_subset");
        if (use("VK_KHR_8bit_storage")) chain(storage8);
        if (use("VK_KHR_shader_float16_int8")) chain(arithmetic);
        if (version >= VK_API_VERSION_1_3 && use("VK_KHR_cooperative_matrix"))
            chain(memoryModel), chain(sizeControl), chain(maintenance4), chain(matrices);
        physical.getFeatures2(&core);
        // Bounds checks cost speed, and no kernel relies on them.
        auto all = std::exchange(core.features, vk::PhysicalDeviceFeatures());
        core.features.shaderFloat64 = all.shaderFloat64;
        core.features.shaderInt64 = all.shaderInt64;
        core.features.shaderInt16 = all.shaderInt16;
        core.features.shaderStorageBufferArrayDynamicIndexing = all.shaderStorageBufferArrayDynamicIndexing;
        matrices.cooperativeMatrixRobustBufferAccess = false;
    }
};

// One with timestamps, and then one without graphics: that disturbs an app's drawing less, and NVIDIA gives its
// kernels more shared memory.
int computeFamily(vk::PhysicalDevice physical) {
    auto families = physical.getQueueFamilyProperties();
    int best = -1, bestRank = -1;
    for (size_t i = 0; i < families.size(); i++) {
        auto flags = families[i].queueFlags;
        int rank = 2 * (families[i].timestampValidBits > 0) + !(flags & vk::QueueFlagBits::eGraphics);
        if (flags & vk::QueueFlagBits::eCompute && rank > bestRank) best = int(i), bestRank = rank;
    }
    return best;
}

std::string quoted(const std::string& text) {
    std::string out;
    for (char c : text) out += c == '"' || c == '\\' || (c >= 0 && c < ' ') ? ' ' : c;
    return '"' + out + '"';
}

std::string describe(vk::PhysicalDevice physical) {
    auto available = physical.enumerateDeviceExtensionProperties();
    Features f(physical);
    vk::PhysicalDeviceProperties2 all;
    vk::PhysicalDeviceSubgroupProperties subgroup;
    vk::PhysicalDeviceMaintenance3Properties allocation;
    vk::PhysicalDeviceDriverProperties driver;
    vk::PhysicalDeviceSubgroupSizeControlProperties sizes;
    vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia;
    vk::PhysicalDeviceShaderCorePropertiesAMD amd;
    auto chain = [&](auto& properties) { properties.pNext = std::exchange(all.pNext, &properties); };
    chain(subgroup), chain(allocation);
    if (lists(available, "VK_KHR_driver_properties")) chain(driver);
    if (f.sizeControl.subgroupSizeControl) chain(sizes);
    if (lists(available, "VK_NV_shader_sm_builtins")) chain(nvidia);
    if (lists(available, "VK_AMD_shader_core_properties")) chain(amd);
    physical.getProperties2(&all);
    auto& p = all.properties;
    auto& limits = p.limits;
    uint64_t memory = 0;
    for (auto& heap : physical.getMemoryProperties().memoryHeaps)
        if (heap.flags & vk::MemoryHeapFlagBits::eDeviceLocal) memory = std::max<uint64_t>(memory, heap.size);
    bool matrices = f.matrices.cooperativeMatrix && f.memoryModel.vulkanMemoryModel && f.arithmetic.shaderFloat16 &&
                    f.sizeControl.computeFullSubgroups &&
                    (sizes.requiredSubgroupSizeStages & vk::ShaderStageFlagBits::eCompute);

    std::ostringstream out;
    out.imbue(std::locale::classic());
    auto field = [&](const char* name, auto value) { out << ",\"" << name << "\":" << value; };
    out << "{\"name\":" << quoted(p.deviceName);
    field("vendor_id", p.vendorID), field("type", int(p.deviceType)), field("api", p.apiVersion);
    field("driver_name", quoted(driver.driverName)), field("driver_info", quoted(driver.driverInfo));
    field("driver_version", p.driverVersion), field("memory", memory);
    field("units", nvidia.shaderSMCount +
                       amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray);
    field("storage8", f.storage8.storageBuffer8BitAccess), field("storage16", f.storage16.storageBuffer16BitAccess);
    field("float64", f.core.features.shaderFloat64), field("subgroup", subgroup.subgroupSize);
    field("subgroup_min", sizes.minSubgroupSize), field("subgroup_max", sizes.maxSubgroupSize);
    field("binding_range", limits.maxStorageBufferRange), field("allocation", allocation.maxMemoryAllocationSize);
    field("bindings", std::min(limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers));
    field("shared_memory", limits.maxComputeSharedMemorySize);
    field("invocations", std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]));
    field("grid", *std::min_element(limits.maxComputeWorkGroupCount.begin(), limits.maxComputeWorkGroupCount.end()));
    field("tick_ns", limits.timestampPeriod);
    field("tick_bits", physical.getQueueFamilyProperties()[computeFamily(physical)].timestampValidBits);
    out << ",\"fragments\":[";
    const char* comma = "";
    if (matrices)
        for (auto& m : physical.getCooperativeMatrixPropertiesKHR()) {
            auto half = vk::ComponentTypeKHR::eFloat16, single = vk::ComponentTypeKHR::eFloat32;
            if (m.AType == half && m.BType == half && m.CType == single && m.ResultType == single &&
                m.scope == vk::ScopeKHR::eSubgroup)
                out << std::exchange(comma, ",") << '[' << m.MSize << ',' << m.NSize << ',' << m.KSize << ']';
        }
    return out.str() + "]}";
}

VKAPI_ATTR vk::Bool32 VKAPI_CALL keepMessage(vk::DebugUtilsMessageSeverityFlagBitsEXT, vk::DebugUtilsMessageTypeFlagsEXT,
                                             const vk::DebugUtilsMessengerCallbackDataEXT* data, void*) {
    std::lock_guard guard(messageLock);
    if (messages.size() < 1 << 16) messages += std::string(data->pMessage) + "\n";
    return false;
}

}  // namespace

std::string start(const char* loader, bool validate) {
    if (messenger) instance.destroy(std::exchange(messenger, nullptr));
    if (instance) std::exchange(instance, nullptr).destroy();
    // Never closed: drivers run threads of their own until the process ends.
    auto library = new vk::detail::DynamicLoader(loader);
    VULKAN_HPP_DEFAULT_DISPATCHER = {};
    VULKAN_HPP_DEFAULT_DISPATCHER.init(library->getProcAddress<PFN_vkGetInstanceProcAddr>("vkGetInstanceProcAddr"));

    std::vector<const char*> layers, extensions;
    vk::ApplicationInfo application("pumice", 1, "pumice", 1, VK_API_VERSION_1_3);
    vk::InstanceCreateInfo info({}, &application);
    if (lists(vk::enumerateInstanceExtensionProperties(), "VK_KHR_portability_enumeration")) {
        extensions.push_back("VK_KHR_portability_enumeration");
        info.flags = vk::InstanceCreateFlagBits::eEnumeratePortabilityKHR;
    }
    const char* layer = "VK_LAYER_KHRONOS_validation";
    const vk::Bool32 on = true;
    // Without the second setting the layer does not count what shaders read and write.
    std::vector<vk::LayerSettingEXT> settings;
    for (auto name : {"validate_sync", "syncval_shader_accesses_heuristic"})
        settings.emplace_back(layer, name, vk::LayerSettingTypeEXT::eBool32, 1, &on);
    vk::LayerSettingsCreateInfoEXT layerSettings(settings);
    if (validate) {
        layers.push_back(layer);
        extensions.push_back("VK_EXT_debug_utils");
        info.pNext = &layerSettings;
    }
    instance = vk::createInstance(info.setPEnabledLayerNames(layers).setPEnabledExtensionNames(extensions));
    VULKAN_HPP_DEFAULT_DISPATCHER.init(instance);
    wrapDispatcher();
    using Severity = vk::DebugUtilsMessageSeverityFlagBitsEXT;
    if (validate)
        messenger = instance.createDebugUtilsMessengerEXT(
            {{}, Severity::eError | Severity::eWarning, vk::DebugUtilsMessageTypeFlagBitsEXT::eValidation, keepMessage});

    physicals.clear();
    std::string described;
    for (auto physical : instance.enumeratePhysicalDevices()) {
        if (physical.getProperties().apiVersion < VK_API_VERSION_1_1 || computeFamily(physical) < 0) continue;
        described += (physicals.empty() ? "" : ",") + describe(physical);
        physicals.push_back(physical);
    }
    return "[" + described + "]";
}

OpenDevice openDevice(uint32_t index) {
    auto physical = physicals.at(index);
    Features features(physical);
    uint32_t family = computeFamily(physical);
    float priority = 1;
    vk::DeviceQueueCreateInfo queue({}, family, 1, &priority);
    vk::DeviceCreateInfo info({}, queue, {}, features.extensions, nullptr, &features.core);
    return {physical, physical.createDevice(info), family};
}

std::string takeMessages() {
    std::lock_guard guard(messageLock);
    return std::exchange(messages, "");
}

}  // namespace pumice
