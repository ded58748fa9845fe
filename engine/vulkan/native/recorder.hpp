// Turns the entries of a stream into command buffers.
#pragma once
#include <algorithm>

#include "context.hpp"

namespace pumice {

using Stage = vk::PipelineStageFlagBits;
using Access = vk::AccessFlagBits;

constexpr uint32_t SETS_PER_POOL = 256, DESCRIPTORS_PER_POOL = 4096;
constexpr uint32_t START_OFFSET = 12;  // the last word of prelude.glsl's HEADER

constexpr size_t MAX_STRIPED = 32;  // Any more count as whole spans, which keeps the search short.

struct Span {
    uint64_t start, end;
    Stripes stripes = {};

    // Whether the stripes of each lie between those of the other, as two slices of an image's channels do.
    bool interleaves(const Span& other) const {
        uint64_t pitch = stripes.pitch;
        if (!pitch || pitch != other.stripes.pitch) return false;
        uint64_t gap = ((other.start + other.stripes.first) % pitch + pitch - (start + stripes.first) % pitch) % pitch;
        return gap >= stripes.width && pitch - gap >= other.stripes.width;
    }
};

// The bytes that commands since the last barrier have touched.
struct Touched {
    vector<Span> spans;  // sorted and disjoint
    vector<Span> striped;

    auto endingAfter(uint64_t address) {
        return std::partition_point(spans.begin(), spans.end(), [=](const Span& span) { return span.end <= address; });
    }

    bool meets(const Span& span) {
        for (auto& one : striped)
            if (one.start < span.end && span.start < one.end && !one.interleaves(span)) return true;
        auto next = endingAfter(span.start);
        return next != spans.end() && next->start < span.end;
    }

    void add(const Span& span) {
        if (span.stripes.pitch && striped.size() < MAX_STRIPED) return striped.push_back(span);
        uint64_t start = span.start, end = span.end;
        auto first = endingAfter(start), last = first;
        for (; last != spans.end() && last->start <= end; last++)
            start = std::min(start, last->start), end = std::max(end, last->end);
        spans.insert(spans.erase(first, last), {start, end});
    }

    void clear() { spans.clear(), striped.clear(); }
};

// Records entries, with a barrier only before a command whose bytes conflict with those of earlier ones.
struct Recorder {
    Context& context;
    Recording& recording;
    const uint64_t *first, *last;
    Timing timing;
    vk::CommandBuffer commands = {};
    Touched read = {}, written = {};
    size_t copiesLeft = 0;  // among the entries. Barriers cover transfers until one has followed the last copy.
    bool hasCopied = false;  // since the last barrier
    size_t pool = 0, sets = 0, descriptors = 0;
    const Pipeline* bound = nullptr;
    vector<vk::DescriptorBufferInfo> buffers = {};  // of one command; kept here to save their allocation
    vector<vk::WriteDescriptorSet> writes = {};

    void begin() {
        size_t next = recording.buffers.size();
        if (next == recording.owners.size()) recording.owners.emplace_back(context);
        recording.buffers.push_back(commands = recording.owners[next].begin());
        bound = nullptr;
    }

    // Makes all earlier work visible to later command buffers and to the host.
    void hostBarrier() { barrier(Stage::eHost, Access::eHostRead); }

    void end() { recording.owners[recording.buffers.size() - 1].end(); }

    void record() {
        recording.buffers.clear(), recording.barriers.clear();
        recording.stamps = 0;
        begin();
        for (auto& used : recording.pools) context.device->resetDescriptorPool(*used);
        if (timing) prepareQueries();
        for (auto entry = first; entry != last; entry = nextEntry(entry)) copiesLeft += *entry == COPY;
        for (auto entry = first; entry != last; entry = nextEntry(entry)) {
            if (*entry == COPY)
                run(Command{nullptr, {}, 0, {}, {{0, 0, entry[3], 0}, {1, 0, entry[3], 1}}}, entry + 1);
            else
                for (auto& command : programAt(entry)->commands) run(command, entry + 1);
        }
        stampAround([&] { hostBarrier(); });
        end();
    }

    void prepareQueries() {
        uint32_t needed = 1;
        for (auto entry = first; entry != last; entry = nextEntry(entry)) needed += commandsIn(entry);
        if (needed > recording.queryCapacity) {
            recording.queries = context.device->createQueryPoolUnique({{}, vk::QueryType::eTimestamp, needed + 256});
            recording.queryCapacity = needed + 256;
        }
        commands.resetQueryPool(*recording.queries, 0, needed);
    }

    void stamp(Stage stage) { commands.writeTimestamp(stage, *recording.queries, recording.stamps++); }

    template <typename Barrier>
    void stampAround(Barrier barrier) {
        if (timing == AFTER_COMMANDS) stamp(Stage::eBottomOfPipe);
        barrier();
        if (timing == AFTER_BARRIERS) stamp(Stage::eTopOfPipe);
    }

    // Without `laterStages` the barrier only orders dispatches, which is cheaper.
    void barrier(vk::PipelineStageFlags laterStages, vk::AccessFlags laterAccess) {
        vk::PipelineStageFlags stages = Stage::eComputeShader;
        vk::MemoryBarrier memory(Access::eShaderWrite, Access::eShaderRead | Access::eShaderWrite | laterAccess);
        if (laterStages) {
            stages |= Stage::eTransfer;
            memory.srcAccessMask |= Access::eTransferWrite;
            memory.dstAccessMask |= Access::eTransferRead | Access::eTransferWrite;
        }
        commands.pipelineBarrier(stages, stages | laterStages, {}, memory, {}, {});
        read.clear(), written.clear(), hasCopied = false;
    }

    void run(const Command& command, const uint64_t* slots) {
        bool conflict = false;
        for (auto& r : command.ranges) {
            uint64_t start = slots[r.slot] + r.offset;
            Span span{start, start + r.bytes, r.stripes};
            conflict |= written.meets(span) || (r.written && read.meets(span));
        }
        if (conflict)
            stampAround([&] { barrier(copiesLeft || hasCopied ? Stage::eTransfer : vk::PipelineStageFlags(), {}); });
        else if (timing)
            stamp(Stage::eBottomOfPipe);
        if (timing) recording.barriers += conflict ? '1' : '0';
        buffers.clear();
        for (auto& r : command.ranges) {
            uint64_t start = slots[r.slot] + r.offset;
            (r.written ? written : read).add({start, start + r.bytes, r.stripes});
            buffers.emplace_back(context.buffer(start), uint32_t(start), r.bytes);
        }
        if (command.pipeline) return dispatch(command);
        commands.copyBuffer(buffers[0].buffer, buffers[1].buffer,
                            vk::BufferCopy(buffers[0].offset, buffers[1].offset, buffers[0].range));
        copiesLeft--, hasCopied = true;
    }

    void dispatch(const Command& command) {
        auto& pipeline = *command.pipeline;
        if (sets == SETS_PER_POOL || descriptors + buffers.size() > DESCRIPTORS_PER_POOL) pool++, sets = descriptors = 0;
        if (pool == recording.pools.size()) {
            vk::DescriptorPoolSize size(STORAGE, DESCRIPTORS_PER_POOL);
            recording.pools.push_back(context.device->createDescriptorPoolUnique({{}, SETS_PER_POOL, size}));
        }
        sets++, descriptors += buffers.size();
        vk::DescriptorSet set;
        vk::DescriptorSetAllocateInfo wanted(*recording.pools[pool], *pipeline.setLayout);
        check(VkResult(context.device->allocateDescriptorSets(&wanted, &set)), "vkAllocateDescriptorSets");
        writes.clear();
        auto next = buffers.data();
        for (uint32_t i = 0; i < pipeline.counts.size(); next += pipeline.counts[i++])
            if (pipeline.counts[i]) writes.emplace_back(set, i, 0, pipeline.counts[i], STORAGE, nullptr, next);
        context.device->updateDescriptorSets(writes, {});
        auto bind = [&] {
            if (bound != &pipeline) commands.bindPipeline(vk::PipelineBindPoint::eCompute, pipeline.compiled.handle);
            bound = &pipeline;
            commands.bindDescriptorSets(vk::PipelineBindPoint::eCompute, *pipeline.layout, 0, set, {});
            commands.pushConstants(*pipeline.layout, vk::ShaderStageFlagBits::eCompute, 0, PUSH_BYTES, command.push);
        };
        auto [across, rows, layers] = command.groups;
        if (!command.rowsAtOnce) return bind(), commands.dispatch(across, rows, layers);
        for (uint32_t row = 0; row < rows; row += command.rowsAtOnce) {
            // A push constant says where the part starts: with vkCmdDispatchBase, results were wrong on an H200.
            uint32_t start = row * across;
            bind(), commands.pushConstants(*pipeline.layout, vk::ShaderStageFlagBits::eCompute, START_OFFSET, 4, &start);
            commands.dispatch(across, std::min(command.rowsAtOnce, rows - row), 1);
            hostBarrier(), end(), begin();
        }
    }
};

}  // namespace pumice
