#include "vulkan_host.hpp"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <sstream>
#include <utility>

#include "kompute_adapter.hpp"

VULKAN_HPP_DEFAULT_DISPATCH_LOADER_DYNAMIC_STORAGE

namespace pumice {

VkResult check(VkResult result, const char* call) {
    if (result < 0) throw Failure(result, call);
    return result;
}

namespace {

vk::Instance instance;
vk::DebugUtilsMessengerEXT messenger;
std::vector<vk::PhysicalDevice> physicals;
std::mutex messageLock;
std::string messages;

template <typename Properties>
bool lists(const std::vector<Properties>& extensions, const char* name) {
    return std::any_of(extensions.begin(), extensions.end(),
                       [&](auto& e) { return std::string(e.extensionName.data()) == name; });
}

// Whether GL_NV_cooperative_matrix2 can multiply float16 tiles with float32 sums, for workgroups of 128 and of 256
// invocations and for sides that are any multiple of 32 up to 256. Some drivers list the extension and cannot.
bool multipliesByWorkgroup(vk::PhysicalDevice physical) {
    vk::PhysicalDeviceCooperativeMatrix2FeaturesNV has;
    vk::PhysicalDeviceFeatures2 features({}, &has);
    physical.getFeatures2(&features);
    if (!(has.cooperativeMatrixWorkgroupScope && has.cooperativeMatrixFlexibleDimensions &&
          has.cooperativeMatrixTensorAddressing && has.cooperativeMatrixPerElementOperations))
        return false;
    vk::PhysicalDeviceCooperativeMatrix2PropertiesNV limits;
    vk::PhysicalDeviceProperties2 properties({}, &limits);
    physical.getProperties2(&properties);
    auto shapes = physical.getCooperativeMatrixFlexibleDimensionsPropertiesNV();
    auto serves = [&](uint32_t invocations) {
        return std::any_of(shapes.begin(), shapes.end(), [&](auto& m) {
            auto half = vk::ComponentTypeKHR::eFloat16, single = vk::ComponentTypeKHR::eFloat32;
            return m.AType == half && m.BType == half && m.CType == single && m.ResultType == single &&
                   m.scope == vk::ScopeKHR::eWorkgroup && m.workgroupInvocations == invocations &&
                   32 % m.MGranularity == 0 && 32 % m.NGranularity == 0 && 32 % m.KGranularity == 0;
        });
    };
    return limits.cooperativeMatrixFlexibleDimensionsMaxDimension >= 256 && serves(128) && serves(256);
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
    vk::PhysicalDeviceShaderIntegerDotProductFeatures dot;
    vk::PhysicalDeviceCooperativeMatrixFeaturesKHR matrices;
    vk::PhysicalDeviceCooperativeMatrix2FeaturesNV matrices2;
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
        if (use("VK_KHR_shader_integer_dot_product")) chain(dot);
        use("VK_KHR_shader_float_controls");
        if (version >= VK_API_VERSION_1_3) chain(sizeControl), chain(maintenance4);
        if (version >= VK_API_VERSION_1_3 && use("VK_KHR_cooperative_matrix")) {
            chain(memoryModel), chain(matrices);
            const char* second = "VK_NV_cooperative_matrix2";
            if (lists(available, second) && multipliesByWorkgroup(physical) && use(second)) chain(matrices2);
        }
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

// Chooses a compute queue family. It prefers one with timestamps, and then one without graphics, which disturbs an
// app's drawing less and on NVIDIA gives kernels more shared memory.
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

// The family of a discrete GPU's copy engines, which work beside its kernels. Otherwise the compute family.
uint32_t transferFamily(vk::PhysicalDevice physical) {
    auto families = physical.getQueueFamilyProperties();
    bool isDiscrete = physical.getProperties().deviceType == vk::PhysicalDeviceType::eDiscreteGpu;
    for (uint32_t i = 0; isDiscrete && i < families.size(); i++)
        if ((families[i].queueFlags & ~vk::QueueFlagBits::eSparseBinding) == vk::QueueFlagBits::eTransfer) return i;
    return computeFamily(physical);
}

uint32_t timestampBits(vk::PhysicalDevice physical) {
    return physical.getQueueFamilyProperties()[computeFamily(physical)].timestampValidBits;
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
    vk::PhysicalDeviceShaderIntegerDotProductProperties dot;
    vk::PhysicalDeviceFloatControlsProperties floats;
    auto chain = [&](auto& properties) { properties.pNext = std::exchange(all.pNext, &properties); };
    chain(subgroup), chain(allocation);
    if (lists(available, "VK_KHR_driver_properties")) chain(driver);
    if (f.sizeControl.subgroupSizeControl) chain(sizes);
    if (lists(available, "VK_NV_shader_sm_builtins")) chain(nvidia);
    if (lists(available, "VK_AMD_shader_core_properties")) chain(amd);
    if (f.dot.shaderIntegerDotProduct) chain(dot);
    if (lists(available, "VK_KHR_shader_float_controls")) chain(floats);
    physical.getProperties2(&all);
    auto& p = all.properties;
    auto& limits = p.limits;
    uint64_t memory = 0;
    auto heaps = physical.getMemoryProperties();
    for (uint32_t i = 0; i < heaps.memoryHeapCount; i++)  // The rest of the array may hold anything.
        if (auto& heap = heaps.memoryHeaps[i]; heap.flags & vk::MemoryHeapFlagBits::eDeviceLocal)
            memory = std::max<uint64_t>(memory, heap.size);
    using Operation = vk::SubgroupFeatureFlagBits;
    auto wanted = Operation::eBasic | Operation::eVote | Operation::eArithmetic | Operation::eBallot | Operation::eShuffle;
    bool subgroups = (subgroup.supportedOperations & wanted) == wanted && f.sizeControl.computeFullSubgroups &&
                     (sizes.requiredSubgroupSizeStages & subgroup.supportedStages & vk::ShaderStageFlagBits::eCompute);
    bool matrices =
        subgroups && f.matrices.cooperativeMatrix && f.memoryModel.vulkanMemoryModel && f.arithmetic.shaderFloat16;
    std::ostringstream build;
    for (uint8_t byte : p.pipelineCacheUUID) build << std::hex << byte / 16 << byte % 16;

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
    field("tick_ns", std::isfinite(limits.timestampPeriod) ? std::max(limits.timestampPeriod, 0.0f) : 0);
    field("tick_bits", timestampBits(physical));
    field("lists_matrices", matrices), field("driver_id", int(driver.driverID));
    field("workgroup_matrices", f.matrices2.cooperativeMatrixWorkgroupScope);
    field("matrix_reductions", f.matrices2.cooperativeMatrixReductions && f.matrices2.cooperativeMatrixConversions);
    field("subgroup_operations", subgroups), field("int8", f.arithmetic.shaderInt8);
    field("dot", f.dot.shaderIntegerDotProduct), field("signed_dot", dot.integerDotProduct4x8BitPackedSignedAccelerated);
    field("mixed_dot", dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated);
    field("preserves16", floats.shaderSignedZeroInfNanPreserveFloat16);
    field("preserves32", floats.shaderSignedZeroInfNanPreserveFloat32);
    field("preserves64", floats.shaderSignedZeroInfNanPreserveFloat64);
    field("registers", amd.maxVgprAllocation), field("build", quoted(build.str()));
    field("register_file", amd.simdPerComputeUnit * amd.vgprsPerSimd * amd.wavefrontSize);
    return out.str() + "}";
}

VKAPI_ATTR vk::Bool32 VKAPI_CALL keepMessage(vk::DebugUtilsMessageSeverityFlagBitsEXT, vk::DebugUtilsMessageTypeFlagsEXT,
                                             const vk::DebugUtilsMessengerCallbackDataEXT* data, void*) {
    std::lock_guard guard(messageLock);
    if (messages.size() < 1 << 16) messages += std::string(data->pMessage) + "\n";
    return false;
}

}  // namespace

std::string start(PFN_vkGetInstanceProcAddr loader, bool validate) {
    if (messenger) instance.destroy(std::exchange(messenger, nullptr));
    if (instance) std::exchange(instance, nullptr).destroy();
    VULKAN_HPP_DEFAULT_DISPATCHER = {};
    VULKAN_HPP_DEFAULT_DISPATCHER.init(loader);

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
    adaptDispatcher();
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

std::string fragments(uint32_t index) {
    std::string shapes;
    for (auto& m : physicals.at(index).getCooperativeMatrixPropertiesKHR()) {
        if (m.AType == m.BType && m.CType == m.ResultType && m.scope == vk::ScopeKHR::eSubgroup &&
            !m.saturatingAccumulation)
            shapes += (shapes.empty() ? "[" : ",[") + std::to_string(int(m.AType)) + ',' + std::to_string(int(m.CType)) +
                      ',' + std::to_string(m.MSize) + ',' + std::to_string(m.NSize) + ',' + std::to_string(m.KSize) + ']';
    }
    return "[" + shapes + "]";
}

OpenDevice openDevice(uint32_t index) {
    auto physical = physicals.at(index);
    Features features(physical);
    uint32_t family = computeFamily(physical), transfers = transferFamily(physical);
    float priority = 1;
    std::vector<vk::DeviceQueueCreateInfo> queues{{{}, family, 1, &priority}};
    if (transfers != family) queues.push_back({{}, transfers, 1, &priority});
    vk::DeviceCreateInfo info({}, queues, {}, features.extensions, nullptr, &features.core);
    return {physical, physical.createDevice(info), family, transfers, timestampBits(physical)};
}

std::string takeMessages() {
    std::lock_guard guard(messageLock);
    return std::exchange(messages, "");
}

}  // namespace pumice
