// The C interface that engine/bridge.py calls: blocks of memory, pipelines, and streams of commands.
//
// An address is (block << 32 | byte offset). A stream is 64-bit words, a run of entries:
//   COPY, source address, target address, bytes
//   a program, then one address for each of its slots
//   a baked stream, alone
// Functions return 0 or a negative VkResult, and pm_text() then says what failed. The caller serialises calls on
// one context, except for pm_pipeline and pm_wait, which any thread may make at any time.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "vulkan_host.hpp"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace {

using namespace pumice;
using std::make_shared;
using std::shared_ptr;
using std::vector;
using Stage = vk::PipelineStageFlagBits;
using Access = vk::AccessFlagBits;

constexpr uint64_t COPY = 0;
constexpr uint32_t PUSH_BYTES = 128, SETS_PER_POOL = 256, DESCRIPTORS_PER_POOL = 4096;
constexpr uint32_t START_OFFSET = 12;  // the last word of prelude.glsl's HEADER
constexpr auto STORAGE = vk::DescriptorType::eStorageBuffer;
thread_local std::string text;

struct Pipeline {
    vector<uint32_t> counts;  // descriptors in each binding
    vk::UniqueDescriptorSetLayout setLayout;
    vk::UniquePipelineLayout layout;
    shared_ptr<kp::Algorithm> algorithm;
    vk::Pipeline handle;
};

struct Range {
    uint64_t slot, offset, bytes, written;
};

struct Command {
    const Pipeline* pipeline;  // none for a copy from the first range to the second
    uint32_t groups[3];
    uint32_t rowsAtOnce;  // unless 0, the most rows of workgroups in one submit
    unsigned char push[PUSH_BYTES];
    vector<Range> ranges;
};

// Command buffers with the descriptor sets and timestamps that they refer to. Each but the first starts a submit.
struct Recording {
    vector<shared_ptr<kp::Sequence>> sequences;
    vector<vk::CommandBuffer> buffers;
    vector<vk::UniqueDescriptorPool> pools;
    vk::UniqueQueryPool queries;
    uint32_t queryCapacity = 0, stamps = 0;
    vector<uint8_t> barriers;  // for each command, whether a barrier precedes it
};

struct Program {
    uint64_t slots = 0;
    vector<Command> commands;
    // A baked stream has these instead: its entries, and its recordings without and with timestamps.
    vector<uint64_t> stream;
    shared_ptr<Recording> baked[2];
};

struct Submission {
    uint64_t ticket;
    shared_ptr<vk::UniqueFence> fence;
    vector<shared_ptr<Recording>> transient, baked;
};

struct Context {
    vk::UniqueDevice owner;  // first, so that it is destroyed last
    shared_ptr<vk::PhysicalDevice> physical;
    shared_ptr<vk::Device> device;
    shared_ptr<vk::Queue> queue;
    uint32_t family;
    vk::UniquePipelineCache cache;
    vector<shared_ptr<kp::Tensor>> blocks;
    shared_ptr<kp::Tensor> placeholder;  // kp::Algorithm builds nothing without a tensor
    std::deque<Pipeline> pipelines;
    std::map<Program*, std::unique_ptr<Program>> programs;
    vector<shared_ptr<Recording>> spareRecordings;
    vector<shared_ptr<vk::UniqueFence>> spareFences;
    std::deque<Submission> running;
    uint64_t tickets = 0;
    std::mutex lock;  // guards pipelines and running

    vk::Buffer buffer(uint64_t address) { return blocks.at(address >> 32)->constructDescriptorBufferInfo().buffer; }

    template <typename T, typename... Arguments>
    shared_ptr<T> construct(Arguments... arguments) {
        shared_ptr<T> made;
        try {
            unowned = {};
            made = make_shared<T>(physical, device, arguments...);
        } catch (...) {
            device->destroy(unowned.buffer), device->free(unowned.memory);
            throw;
        }
        return deferred ? throw *deferred : made;
    }

    shared_ptr<kp::Tensor> tensor(uint32_t bytes, bool host) {
        using T = kp::Tensor;
        std::unique_ptr<void, decltype(&std::free)> initial(std::calloc(host ? bytes : 1, 1), std::free);
        if (!initial) throw std::bad_alloc();
        auto type = host ? T::TensorTypes::eHost : T::TensorTypes::eStorage;
        return construct<T>(initial.get(), bytes, 1, T::TensorDataTypes::eBool, type);
    }
};

// The bytes that commands since the last barrier have touched, as disjoint ranges by their ends.
struct Touched {
    std::map<uint64_t, uint64_t> starts;

    bool meets(uint64_t start, uint64_t end) const {
        auto next = starts.upper_bound(start);
        return next != starts.end() && next->second < end;
    }

    void add(uint64_t start, uint64_t end) {
        for (auto next = starts.lower_bound(start); next != starts.end() && next->second <= end;) {
            start = std::min(start, next->second), end = std::max(end, next->first);
            next = starts.erase(next);
        }
        starts[end] = start;
    }
};

const Program* programAt(const uint64_t* entry) { return reinterpret_cast<const Program*>(*entry); }
bool isBaked(const uint64_t* entry) { return *entry != COPY && !programAt(entry)->stream.empty(); }
const uint64_t* nextEntry(const uint64_t* entry) { return entry + (*entry == COPY ? 4 : 1 + programAt(entry)->slots); }

// Timestamps to copy to a host address, once the recording that wrote them has run.
struct Stamps {
    const Recording* recording = nullptr;
    uint64_t address = 0;
};

// A kp::Sequence shows its command buffer only to an operation.
struct Lend : kp::OpBase {
    vk::CommandBuffer commands;
    void record(const vk::CommandBuffer& given) override { commands = given; }
    void preEval(const vk::CommandBuffer&) override {}
    void postEval(const vk::CommandBuffer&) override {}
};

// Records entries, with a barrier only before a command whose bytes conflict with those of earlier ones.
struct Recorder {
    Context& context;
    Recording& recording;
    const uint64_t *first, *last;
    bool timed;
    vk::CommandBuffer commands = {};
    Touched read = {}, written = {};
    bool copies = false;  // whether the entries include any
    size_t pool = 0, sets = 0, descriptors = 0;

    void begin() {
        size_t next = recording.buffers.size();
        if (next == recording.sequences.size())
            recording.sequences.push_back(context.construct<kp::Sequence>(context.queue, context.family));
        auto lend = make_shared<Lend>();
        recording.sequences[next]->record(lend);
        recording.buffers.push_back(commands = lend->commands);
    }

    void end() {
        barrier(Stage::eHost, Access::eHostRead);  // later command buffers and the host have nothing to wait for
        recording.sequences[recording.buffers.size() - 1]->clear();  // ends the buffer, and forgets only the Lend
    }

    void record(Stamps earlier) {
        recording.buffers.clear(), recording.barriers.clear();
        recording.stamps = 0;
        begin();
        for (auto& used : recording.pools) context.device->resetDescriptorPool(*used);
        if (earlier.recording && earlier.recording->stamps)
            commands.copyQueryPoolResults(*earlier.recording->queries, 0, earlier.recording->stamps,
                                          context.buffer(earlier.address), uint32_t(earlier.address), 8,
                                          vk::QueryResultFlagBits::e64 | vk::QueryResultFlagBits::eWait);
        if (timed && first != last) prepareQueries();
        for (auto entry = first; entry != last; entry = nextEntry(entry)) copies |= *entry == COPY;
        for (auto entry = first; entry != last; entry = nextEntry(entry)) {
            stamp();
            if (*entry == COPY)
                run(Command{nullptr, {}, 0, {}, {{0, 0, entry[3], 0}, {1, 0, entry[3], 1}}}, entry + 1);
            else
                for (auto& command : programAt(entry)->commands) run(command, entry + 1);
        }
        end();
    }

    void prepareQueries() {
        uint32_t needed = 0;
        for (auto entry = first; entry != last; entry = nextEntry(entry))
            needed += 1 + (*entry == COPY ? 1 : programAt(entry)->commands.size());
        if (needed > recording.queryCapacity) {
            recording.queries = context.device->createQueryPoolUnique({{}, vk::QueryType::eTimestamp, needed + 256});
            recording.queryCapacity = needed + 256;
        }
        commands.resetQueryPool(*recording.queries, 0, needed);
    }

    void stamp() {
        if (timed) commands.writeTimestamp(Stage::eBottomOfPipe, *recording.queries, recording.stamps++);
    }

    // With no later stages the barrier is for dispatches alone, which is cheaper.
    void barrier(vk::PipelineStageFlags laterStages, vk::AccessFlags laterAccess) {
        vk::PipelineStageFlags stages = Stage::eComputeShader;
        vk::MemoryBarrier memory(Access::eShaderWrite, Access::eShaderRead | Access::eShaderWrite | laterAccess);
        if (laterStages) {
            stages |= Stage::eTransfer;
            memory.srcAccessMask |= Access::eTransferWrite;
            memory.dstAccessMask |= Access::eTransferRead | Access::eTransferWrite;
        }
        commands.pipelineBarrier(stages, stages | laterStages, {}, memory, {}, {});
        read.starts.clear(), written.starts.clear();
    }

    void run(const Command& command, const uint64_t* slots) {
        bool conflict = false;
        for (auto& r : command.ranges) {
            uint64_t start = slots[r.slot] + r.offset, end = start + r.bytes;
            conflict |= written.meets(start, end) || (r.written && read.meets(start, end));
        }
        if (conflict) barrier(copies ? Stage::eTransfer : vk::PipelineStageFlags(), {});
        recording.barriers.push_back(conflict);
        vector<vk::DescriptorBufferInfo> buffers;
        for (auto& r : command.ranges) {
            uint64_t start = slots[r.slot] + r.offset;
            (r.written ? written : read).add(start, start + r.bytes);
            buffers.emplace_back(context.buffer(start), uint32_t(start), r.bytes);
        }
        if (command.pipeline)
            dispatch(command, buffers);
        else
            commands.copyBuffer(buffers[0].buffer, buffers[1].buffer,
                                vk::BufferCopy(buffers[0].offset, buffers[1].offset, buffers[0].range));
        stamp();
    }

    void dispatch(const Command& command, const vector<vk::DescriptorBufferInfo>& buffers) {
        auto& pipeline = *command.pipeline;
        if (sets == SETS_PER_POOL || descriptors + buffers.size() > DESCRIPTORS_PER_POOL) pool++, sets = descriptors = 0;
        if (pool == recording.pools.size()) {
            vk::DescriptorPoolSize size(STORAGE, DESCRIPTORS_PER_POOL);
            recording.pools.push_back(context.device->createDescriptorPoolUnique({{}, SETS_PER_POOL, size}));
        }
        sets++, descriptors += buffers.size();
        auto set = context.device->allocateDescriptorSets({*recording.pools[pool], *pipeline.setLayout})[0];
        vector<vk::WriteDescriptorSet> writes;
        auto next = buffers.data();
        for (uint32_t i = 0; i < pipeline.counts.size(); next += pipeline.counts[i++])
            if (pipeline.counts[i]) writes.emplace_back(set, i, 0, pipeline.counts[i], STORAGE, nullptr, next);
        context.device->updateDescriptorSets(writes, {});
        auto bind = [&] {
            commands.bindPipeline(vk::PipelineBindPoint::eCompute, pipeline.handle);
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
            end(), begin();
        }
    }
};

template <typename T>
T takeLast(vector<T>& spare) {
    T last = std::move(spare.back());
    spare.pop_back();
    return last;
}

shared_ptr<Recording> record(Context& c, const uint64_t* first, const uint64_t* last, bool timed, Stamps earlier = {}) {
    auto recording = c.spareRecordings.empty() ? make_shared<Recording>() : takeLast(c.spareRecordings);
    Recorder{c, *recording, first, last, timed}.record(earlier);
    return recording;
}

// Takes back the command buffers and fences of submissions that have ended.
void reap(Context& c) {
    std::lock_guard guard(c.lock);
    while (!c.running.empty() && c.device->getFenceStatus(**c.running.front().fence) == vk::Result::eSuccess) {
        auto done = std::move(c.running.front());
        c.running.pop_front();
        c.spareRecordings.insert(c.spareRecordings.end(), done.transient.begin(), done.transient.end());
        // A fence that another thread still waits on must not be reset.
        if (done.fence.use_count() == 1) c.device->resetFences(**done.fence), c.spareFences.push_back(done.fence);
    }
}

template <typename Work>
int guarded(Work work) {
    try {
        deferred.reset();
        work();
        return 0;
    } catch (const Failure& failure) {
        return text = failure.what(), failure.result;
    } catch (const vk::SystemError& failure) {
        return text = deferred ? deferred->what() : failure.what(), failure.code().value();
    } catch (const std::bad_alloc&) {
        return text = "the host is out of memory", VK_ERROR_OUT_OF_HOST_MEMORY;
    } catch (const std::exception& failure) {
        return text = failure.what(), VK_ERROR_UNKNOWN;
    }
}

uint64_t keep(Context* c, std::unique_ptr<Program> program) {
    auto handle = program.get();
    c->programs[handle] = std::move(program);
    return reinterpret_cast<uint64_t>(handle);
}

}  // namespace

EXPORT const char* pm_text() { return text.c_str(); }

EXPORT const char* pm_messages() { return (text = takeMessages()).c_str(); }

// Leaves the devices, as JSON, in pm_text().
EXPORT int pm_start(const char* loader, int validate) {
    return guarded([&] { text = start(loader, validate); });
}

EXPORT int pm_open(uint32_t index, const char* cache, uint64_t cacheBytes, Context** opened) {
    return guarded([&] {
        auto c = std::make_unique<Context>();
        auto open = openDevice(index);
        c->owner = vk::UniqueDevice(open.device, {nullptr, VULKAN_HPP_DEFAULT_DISPATCHER});
        c->physical = make_shared<vk::PhysicalDevice>(open.physical);
        c->device = make_shared<vk::Device>(open.device);
        c->queue = make_shared<vk::Queue>(open.device.getQueue(open.family, 0));
        c->family = open.family;
        c->cache = open.device.createPipelineCacheUnique({{}, size_t(cacheBytes), cache});
        c->placeholder = c->tensor(256, false);
        *opened = c.release();
    });
}

EXPORT int pm_close(Context* c) {
    int result = guarded([&] { c->device->waitIdle(); });
    if (!result || result == VK_ERROR_DEVICE_LOST) delete c;  // otherwise work may still be running in its memory
    return result;
}

// With no room given, only measures.
EXPORT int pm_pipeline_cache(Context* c, char* room, size_t* bytes) {
    return guarded([&] { check(VkResult(c->device->getPipelineCacheData(*c->cache, bytes, room)), "vkGetPipelineCacheData"); });
}

// A host block is asked for by passing somewhere to put its mapping.
EXPORT int pm_allocate(Context* c, uint32_t bytes, void** mapped, uint64_t* address) {
    return guarded([&] {
        auto block = c->tensor(bytes, mapped);
        size_t index = std::find(c->blocks.begin(), c->blocks.end(), nullptr) - c->blocks.begin();
        c->blocks.resize(std::max(c->blocks.size(), index + 1));
        c->blocks[index] = block;
        if (mapped) *mapped = block->rawData();
        *address = uint64_t(index) << 32;
    });
}

EXPORT int pm_free(Context* c, uint64_t address) {
    return guarded([&] { reap(*c), c->blocks.at(address >> 32).reset(); });
}

EXPORT int pm_pipeline(Context* c, const uint32_t* spirv, uint64_t words, const uint32_t* counts, uint32_t bindings,
                       uint32_t subgroupSize, uint64_t* made) {
    return guarded([&] {
        Pipeline pipeline;
        pipeline.counts.assign(counts, counts + bindings);
        vector<vk::DescriptorSetLayoutBinding> layout;
        for (uint32_t i = 0; i < bindings; i++) layout.emplace_back(i, STORAGE, counts[i], vk::ShaderStageFlagBits::eCompute);
        pipeline.setLayout = c->device->createDescriptorSetLayoutUnique({{}, layout});
        vk::PushConstantRange push(vk::ShaderStageFlagBits::eCompute, 0, PUSH_BYTES);
        pipeline.layout = c->device->createPipelineLayoutUnique({{}, *pipeline.setLayout, push});
        PipelineRequest request{*pipeline.layout, *c->cache, subgroupSize, {}};
        pipelineRequest = &request;
        // Built in two steps, so that the destructor frees what a failed build leaves behind.
        pipeline.algorithm = make_shared<kp::Algorithm>(c->device);
        pipeline.algorithm->rebuild({c->placeholder}, vector(spirv, spirv + words));
        pipeline.handle = request.made;
        std::lock_guard guard(c->lock);
        *made = reinterpret_cast<uint64_t>(&c->pipelines.emplace_back(std::move(pipeline)));
    });
}

// Each dispatch is: pipeline, three workgroup counts, 16 words of push constants, the number of ranges, the Ranges.
// The high half of the third count is its rowsAtOnce.
EXPORT int pm_program(Context* c, const uint64_t* words, uint64_t count, uint64_t slots, uint64_t* made) {
    return guarded([&] {
        auto program = std::make_unique<Program>();
        program->slots = slots;
        for (auto at = words; at != words + count; at += 21 + 4 * at[20]) {
            Command command{reinterpret_cast<Pipeline*>(at[0]), {uint32_t(at[1]), uint32_t(at[2]), uint32_t(at[3])},
                            uint32_t(at[3] >> 32), {}, {}};
            std::memcpy(command.push, at + 4, PUSH_BYTES);
            for (auto r = at + 21; r != at + 21 + 4 * at[20]; r += 4) command.ranges.push_back({r[0], r[1], r[2], r[3]});
            program->commands.push_back(std::move(command));
        }
        *made = keep(c, std::move(program));
    });
}

// Keeps a stream as a command buffer. Its programs must outlive it.
EXPORT int pm_bake(Context* c, const uint64_t* words, uint64_t count, uint64_t* made) {
    return guarded([&] {
        auto program = std::make_unique<Program>();
        program->stream.assign(words, words + count);
        program->baked[0] = record(*c, words, words + count, false);
        *made = keep(c, std::move(program));
    });
}

EXPORT int pm_forget(Context* c, uint64_t program) {
    return guarded([&] { c->programs.erase(reinterpret_cast<Program*>(program)); });
}

// Submits a stream at once. With `barriers`, it is timed as well: `barriers` gets a byte for each command, and the
// host memory at `stampAddress` gets 64-bit ticks, one before each entry and one after each of its commands.
// A baked stream counts as the entries in it.
EXPORT int pm_submit(Context* c, const uint64_t* words, uint64_t count, uint8_t* barriers, uint64_t stampAddress,
                     uint64_t* ticket) {
    return guarded([&] {
        reap(*c);
        bool timed = barriers;
        Submission submission;
        vector<vector<vk::CommandBuffer>> submits(1);
        Stamps uncopied;
        auto add = [&](shared_ptr<Recording> recording, vector<shared_ptr<Recording>>& owners) {
            owners.push_back(recording);
            submits.back().push_back(recording->buffers[0]);
            for (size_t i = 1; i < recording->buffers.size(); i++) submits.push_back({recording->buffers[i]});
            if (!timed) return;
            barriers = std::copy(recording->barriers.begin(), recording->barriers.end(), barriers);
            uncopied = {recording->stamps ? recording.get() : nullptr, stampAddress};
            stampAddress += 8 * recording->stamps;
        };
        for (auto at = words, end = words + count; at != end || uncopied.recording;) {
            auto last = at;
            while (last != end && !isBaked(last)) last = nextEntry(last);
            if (last != at || uncopied.recording) {
                add(record(*c, at, last, timed, uncopied), submission.transient);
                at = last;
            } else {
                auto program = reinterpret_cast<Program*>(*at++);
                auto& stream = program->stream;
                if (!program->baked[timed])
                    program->baked[timed] = record(*c, stream.data(), stream.data() + stream.size(), timed);
                add(program->baked[timed], submission.baked);
            }
        }
        submission.fence = c->spareFences.empty() ? make_shared<vk::UniqueFence>(c->device->createFenceUnique({}))
                                                  : takeLast(c->spareFences);
        // kp::Sequence::evalAsync takes one command buffer, never twice at once, and makes a fence each time.
        for (auto& buffers : submits) {
            try {
                auto fence = &buffers == &submits.back() ? **submission.fence : vk::Fence();
                c->queue->submit(vk::SubmitInfo({}, {}, buffers), fence);
            } catch (const vk::SystemError& failure) {
                if (&buffers == &submits.front()) throw;
                guarded([&] { c->device->waitIdle(); });  // half a stream can be neither undone nor sent again
                throw Failure(VK_ERROR_DEVICE_LOST, std::string("after ") + failure.what() + ", a cut dispatch");
            }
        }
        *ticket = submission.ticket = ++c->tickets;
        std::lock_guard guard(c->lock);
        c->running.push_back(std::move(submission));
    });
}

// Polls for the high half of `nanoseconds`, then sleeps for the low half. Returns VK_TIMEOUT if the work still runs.
EXPORT int pm_wait(Context* c, uint64_t ticket, uint64_t nanoseconds) {
    shared_ptr<vk::UniqueFence> fence;
    {
        std::lock_guard guard(c->lock);
        for (auto& submission : c->running)
            if (submission.ticket == ticket) fence = submission.fence;
    }
    auto waited = vk::Result::eSuccess;
    int result = !fence ? 0 : guarded([&] {
        using Clock = std::chrono::steady_clock;
        for (auto until = Clock::now() + std::chrono::nanoseconds(nanoseconds >> 32); Clock::now() < until;) {
            if (c->device->getFenceStatus(**fence) == vk::Result::eSuccess) return;
            std::this_thread::yield();
        }
        waited = c->device->waitForFences(**fence, true, uint32_t(nanoseconds));
    });
    return result ? result : int(waited);
}
