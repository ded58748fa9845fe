// The C interface that engine/vulkan/bridge.py calls: blocks of memory, pipelines, and streams of commands.
//
// An address is (block << 32 | byte offset). A stream is 64-bit words, a run of entries:
//   COPY, source address, target address, bytes
//   a program, then one address for each of its slots
//   a recorded program, which has no slots
// Functions return 0 or a negative VkResult, and pm_text() then says what failed. The caller serialises calls on
// one context, except for pm_pipeline, pm_move and pm_wait, which any thread may make at any time.
#include <charconv>
#include <chrono>
#include <cstring>
#include <string_view>
#include <thread>

#include "copy_threads.hpp"
#include "export.hpp"
#include "recorder.hpp"

namespace {

using namespace pumice;

constexpr size_t KEPT_RECORDINGS = 64, KEPT_TIMES = 64;
thread_local std::string& text = perThread<std::string>();

template <typename T>
T takeLast(vector<T>& spare) {
    T last = std::move(spare.back());
    spare.pop_back();
    return last;
}

shared_ptr<Recording> record(Context& c, Words first, Words last, Timing timing) {
    auto recording = c.spareRecordings.empty() ? make_shared<Recording>() : takeLast(c.spareRecordings);
    Recorder{c, *recording, first, last, timing}.record();
    return recording;
}

void release(Context& c, shared_ptr<Recording> recording) {
    if (recording.use_count() == 1) c.spareRecordings.push_back(std::move(recording));
}

// A loop submits the same entries at the same addresses. So a stream that comes a second time has its recording cached.
shared_ptr<Recording> recordUntimed(Context& c, Words first, Words last) {
    auto& key = c.key;
    key.assign(first, last);
    for (auto entry = first; entry != last; entry = nextEntry(entry))
        if (*entry != COPY) key[entry - first] = programAt(entry)->number;
    auto& kept = c.keptRecordings;
    for (auto one = kept.begin(); one != kept.end(); one++)
        if ((*one)->key == key) return std::rotate(kept.begin(), one, one + 1), kept.front();
    auto recording = record(c, first, last, UNTIMED);
    size_t hash = std::hash<std::string_view>()({reinterpret_cast<const char*>(key.data()), 8 * key.size()});
    // Only as many streams are remembered as can be cached. Otherwise a longer loop would evict each before its reuse.
    if (std::find(c.sightings.begin(), c.sightings.end(), hash) == c.sightings.end()) {
        if (c.sightings.size() == KEPT_RECORDINGS) c.sightings.pop_front();
        c.sightings.push_back(hash);
        return recording;
    }
    if (kept.size() == KEPT_RECORDINGS) release(c, takeLast(kept));
    recording->key = key;
    return *kept.insert(kept.begin(), recording);
}

shared_ptr<Recording> recordTimed(Context& c, Program& program, Timing timing) {
    for (auto& recording : program.timed)
        if (recording.use_count() == 1) return recording;
    auto first = program.stream.data();
    return program.timed.emplace_back(record(c, first, first + program.stream.size(), timing));
}

// Notes which of a recording's timestamps belong to which of its entries.
void expect(Times& times, const Recording& recording, Words first, Words last, bool recorded) {
    uint32_t stamp = uint32_t(times.stamps.size()), command = uint32_t(times.barriers.size());
    for (auto entry = first; entry != last; entry = nextEntry(entry)) {
        uint32_t count = commandsIn(entry);
        if (recorded ? entry == first : *entry != COPY) times.starts.emplace_back(uint32_t(times.entries.size()), command);
        times.entries.push_back({stamp, count});
        stamp += count, command += count;
    }
    times.recordings.push_back(&recording);
    times.stamps.resize(stamp + 1);
    times.barriers += recording.barriers;
}

// The host reads the timestamps, because copying them inside the command buffer takes 43 us on an H200.
void readStamps(Context& c, Times& times) {
    auto next = times.stamps.data();
    for (auto recording : times.recordings) {
        auto flags = vk::QueryResultFlagBits::e64 | vk::QueryResultFlagBits::eWait;
        auto count = recording->stamps;
        check(VkResult(c.device->getQueryPoolResults(*recording->queries, 0, count, 8 * count, next, 8, flags)),
              "vkGetQueryPoolResults");
        next += count;
    }
    // A device's counter may have as few as 36 bits, and then wraps. Each step is taken the short way round.
    uint32_t unused = (64 - c.timestampBits) % 64;
    for (auto& stamp : times.stamps) stamp = c.clock += uint64_t(int64_t((stamp - c.clock) << unused) >> unused);
}

// Takes back the command buffers, fences and timestamps of submissions that have ended.
void reap(Context& c) {
    std::lock_guard guard(c.lock);
    while (!c.running.empty() && c.device->getFenceStatus(**c.running.front().fence) == vk::Result::eSuccess) {
        if (auto& times = c.running.front().times) {
            readStamps(c, *times);
            if (c.times.size() == KEPT_TIMES) c.times.erase(c.times.begin());
            c.times[c.running.front().id] = std::move(times);
        }
        auto done = std::move(c.running.front());
        c.running.pop_front();
        for (auto& recording : done.transient) release(c, std::move(recording));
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

void put(const char* before, int64_t number) {
    char digits[24];
    text.append(before).append(digits, std::to_chars(digits, std::end(digits), number).ptr);
}

void describe(const Times& times) {
    text = "[";
    for (auto [entries, commands] : times.starts)
        put(text.size() > 1 ? ",[" : "[", entries + commands), put(",", commands), text += ']';
    put("]\n", times.stamps[0]), text += ",[";
    for (auto [first, commands] : times.entries)
        for (auto stamp = first; stamp <= first + commands; stamp++)
            put(text.back() == '[' ? "" : ",", times.stamps[stamp] - times.stamps[0]);
    text += "],\"" + times.barriers + '"';
}

uint64_t keep(Context* c, std::unique_ptr<Program> program) {
    auto handle = program.get();
    program->number = ++c->programsMade;
    c->programs[handle] = std::move(program);
    return reinterpret_cast<uint64_t>(handle);
}

// For a call that uses what a submit does, and so cannot run beside one.
template <typename Work>
int alone(Context* c, Work work) {
    return guarded([&] { c->submitter.finish(), work(); });
}

void submit(Context* c, Words words, uint64_t count, Timing timing, uint64_t id) {
    reap(*c);
    Submission submission;
    if (timing) submission.times = std::make_unique<Times>();
    vector<vector<vk::CommandBuffer>> submits(1);
    auto add = [&](shared_ptr<Recording> recording, Words first, Words last, bool recorded) {
        submits.back().push_back(recording->buffers[0]);
        for (size_t i = 1; i < recording->buffers.size(); i++) submits.push_back({recording->buffers[i]});
        if (recording->stamps) expect(*submission.times, *recording, first, last, recorded);
        (recorded ? submission.lasting : submission.transient).push_back(std::move(recording));
    };
    for (auto at = words, end = words + count; at != end;) {
        if (isRecorded(at)) {
            auto& program = *programAt(at++);
            auto first = program.stream.data(), last = first + program.stream.size();
            add(timing ? recordTimed(*c, program, timing) : program.untimed, first, last, true);
            continue;
        }
        auto first = at;
        bool copies = true;
        for (; at != end && !isRecorded(at); at = nextEntry(at)) copies &= *at == COPY;
        add(timing && !copies ? record(*c, first, at, timing) : recordUntimed(*c, first, at), first, at, false);
    }
    submission.fence = c->spareFences.empty() ? make_shared<vk::UniqueFence>(c->device->createFenceUnique({}))
                                              : takeLast(c->spareFences);
    // Kompute's own submit is not used: it takes one command buffer, never twice at once, and makes a new fence.
    for (auto& buffers : submits) {
        try {
            auto fence = &buffers == &submits.back() ? **submission.fence : vk::Fence();
            c->queue->submit(vk::SubmitInfo({}, {}, buffers), fence);
        } catch (const vk::SystemError& failure) {
            if (&buffers == &submits.front()) throw;
            guarded([&] { c->device->waitIdle(); });  // Half a stream can be neither undone nor sent again.
            throw Failure(VK_ERROR_DEVICE_LOST, std::string("after ") + failure.what() + ", a cut dispatch");
        }
    }
    submission.id = id;
    std::lock_guard guard(c->lock);
    c->running.push_back(std::move(submission));
}

}  // namespace

EXPORT const char* pm_text() { return text.c_str(); }

EXPORT const char* pm_messages() { return (text = takeMessages()).c_str(); }

// Leaves the devices, as JSON, in pm_text().
EXPORT int pm_start(PFN_vkGetInstanceProcAddr loader, int validate) {
    return guarded([&] { text = start(loader, validate); });
}

// Leaves the device's shapes of cooperative matrices, as JSON, in pm_text().
EXPORT int pm_fragments(uint32_t index) {
    return guarded([&] { text = fragments(index); });
}

EXPORT int pm_open(uint32_t index, const char* cache, uint64_t cacheBytes, Context** opened) {
    return guarded([&] {
        auto c = std::make_unique<Context>();
        auto open = openDevice(index);
        c->owner = vk::UniqueDevice(open.device, {nullptr, VULKAN_HPP_DEFAULT_DISPATCHER});
        c->physical = make_shared<vk::PhysicalDevice>(open.physical);
        c->device = make_shared<vk::Device>(open.device);
        c->queue = make_shared<vk::Queue>(open.device.getQueue(open.family, 0));
        c->family = open.family, c->timestampBits = open.timestampBits;
        auto transfers = make_shared<vk::Queue>(open.device.getQueue(open.transferFamily, 0));
        c->transfers = {c->physical, c->device, transfers, open.transferFamily};
        c->cache = open.device.createPipelineCacheUnique({{}, size_t(cacheBytes), cache});
        c->placeholder = makeBlock(*c, c->family, 256, DEVICE);
        *opened = c.release();
    });
}

EXPORT int pm_close(Context* c) {
    guarded([&] { c->submitter.finish(); });
    int result = guarded([&] { c->device->waitIdle(); });
    if (!result || result == VK_ERROR_DEVICE_LOST) delete c;  // Otherwise work may still be using its memory.
    return result;
}

// Copies the pipeline cache to `room`. If that is null, it only sets `bytes` to the size.
EXPORT int pm_pipeline_cache(Context* c, char* room, size_t* bytes) {
    return guarded([&] { check(VkResult(c->device->getPipelineCacheData(*c->cache, bytes, room)), "vkGetPipelineCacheData"); });
}

// Gives three words: the block's address, its mapping or 0, and whether the host caches that.
EXPORT int pm_allocate(Context* c, uint32_t bytes, Placement placement, uint64_t* made) {
    return alone(c, [&] {
        auto block = makeBlock(*c, c->transfers.family, bytes, placement);
        auto isFree = [](const Block& one) { return !one.owner; };
        size_t index = std::find_if(c->blocks.begin(), c->blocks.end(), isFree) - c->blocks.begin();
        c->blocks.resize(std::max(c->blocks.size(), index + 1));
        c->blocks[index] = block;
        made[0] = uint64_t(index) << 32, made[1] = reinterpret_cast<uint64_t>(block.mapping), made[2] = block.isCached;
    });
}

EXPORT int pm_free(Context* c, uint64_t address) {
    return alone(c, [&] {
        if (!c->readbacks.empty()) c->transfers.queue->waitIdle();  // An interrupted read may have left copies.
        reap(*c), c->keptRecordings.clear(), c->blocks.at(address >> 32) = {};
    });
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
        PipelineSettings settings{*pipeline.layout, *c->cache, subgroupSize};
        pipeline.compiled = compile(*c, c->placeholder, vector(spirv, spirv + words), settings);
        std::lock_guard guard(c->lock);
        *made = reinterpret_cast<uint64_t>(&c->pipelines.emplace_back(std::move(pipeline)));
    });
}

// Each dispatch is: pipeline, three workgroup counts, 16 words of push constants, the number of ranges, the Ranges.
// The high half of the third count is its rowsAtOnce. Those of a Range's slot, bytes and written are its Stripes.
EXPORT int pm_program(Context* c, const uint64_t* words, uint64_t count, uint64_t slots, uint64_t* made) {
    return guarded([&] {
        auto program = std::make_unique<Program>();
        program->slots = slots;
        program->commands.reserve(count / 25);  // each has at least one range
        for (auto at = words; at != words + count; at += 21 + 4 * at[20]) {
            Command command{reinterpret_cast<Pipeline*>(at[0]), {uint32_t(at[1]), uint32_t(at[2]), uint32_t(at[3])},
                            uint32_t(at[3] >> 32), {}, {}};
            std::memcpy(command.push, at + 4, PUSH_BYTES);
            command.ranges.reserve(at[20]);
            for (auto r = at + 21; r != at + 21 + 4 * at[20]; r += 4) {
                Stripes stripes{uint32_t(r[0] >> 32), uint32_t(r[2] >> 32), uint32_t(r[3] >> 32)};
                command.ranges.push_back({uint32_t(r[0]), r[1], uint32_t(r[2]), uint32_t(r[3]), stripes});
            }
            program->commands.push_back(std::move(command));
        }
        *made = keep(c, std::move(program));
    });
}

// Records a stream into a command buffer that is kept, as a new program. The programs in the stream must outlive it.
EXPORT int pm_record(Context* c, const uint64_t* words, uint64_t count, uint64_t* made) {
    return alone(c, [&] {
        auto program = std::make_unique<Program>();
        program->stream.assign(words, words + count);
        program->untimed = record(*c, words, words + count, UNTIMED);
        *made = keep(c, std::move(program));
    });
}

EXPORT int pm_forget(Context* c, uint64_t program) {
    return guarded([&] { c->programs.erase(reinterpret_cast<Program*>(program)); });
}

// Submits a stream, and gives the submission an id. Ids rise from 1.
EXPORT int pm_submit(Context* c, const uint64_t* words, uint64_t count, Timing timing, uint64_t* id) {
    return alone(c, [&] { submit(c, words, count, timing, c->lastSubmission + 1), *id = ++c->lastSubmission; });
}

// The same, untimed, but another thread records and submits it. Its programs must outlive the next submit, and have no
// cut dispatch. If the driver refuses it, the calls that follow try again, and report that.
EXPORT int pm_submit_later(Context* c, const uint64_t* words, uint64_t count, Timing, uint64_t* id) {
    return alone(c, [&] {
        c->submitter.start([c, stream = vector(words, words + count), next = c->lastSubmission + 1] {
            try {
                deferred.reset(), submit(c, stream.data(), stream.size(), UNTIMED, next);
            } catch (...) {
                guarded([&] { c->queue->waitIdle(); });  // That frees command buffers for the next try.
                throw;
            }
        });
        *id = c->lastInBackground = ++c->lastSubmission;
    });
}

// Copies to the host on the transfer queue, beside whatever runs. The caller has waited for the work that wrote the
// source. The id is for pm_wait alone.
EXPORT int pm_read_back(Context* c, uint64_t source, uint64_t target, uint64_t bytes, uint64_t* id) {
    return alone(c, [&] {
        std::lock_guard guard(c->lock);
        auto isFree = [&](const Readback& one) {
            return one.fence.use_count() == 1 && (!one.id || c->device->getFenceStatus(**one.fence) == vk::Result::eSuccess);
        };
        auto found = std::find_if(c->readbacks.begin(), c->readbacks.end(), isFree);
        auto& readback = found != c->readbacks.end() ? *found : c->readbacks.emplace_back(Readback{
            Commands(c->transfers), make_shared<vk::UniqueFence>(c->device->createFenceUnique({}))});
        readback.id = 0;
        c->device->resetFences(**readback.fence);
        auto commands = readback.commands.begin();
        commands.copyBuffer(c->buffer(source), c->buffer(target), vk::BufferCopy(uint32_t(source), uint32_t(target), bytes));
        vk::MemoryBarrier written(Access::eTransferWrite, Access::eHostRead | Access::eTransferWrite);
        commands.pipelineBarrier(Stage::eTransfer, Stage::eHost | Stage::eTransfer, {}, written, {}, {});
        readback.commands.end();
        c->transfers.queue->submit(vk::SubmitInfo({}, {}, commands), **readback.fence);
        *id = readback.id = ++c->lastReadback;
    });
}

// Leaves the times of a timed submission that has ended in pm_text(), once, or else nothing. They are two lines:
//   [[tick, command], ...]       where each program of the stream starts in the lists below
//   base, [ticks], "barriers"    a tick before each entry and after each of its commands; a digit for each command
// Ticks count from the base. A recorded program counts as the entries in it, and copies only count among programs.
EXPORT int pm_times(Context* c, uint64_t id) {
    return alone(c, [&] {
        text.clear();
        if (!c->times.count(id)) reap(*c);
        auto found = c->times.extract(id);
        if (found && !found.mapped()->stamps.empty()) describe(*found.mapped());
    });
}

EXPORT void pm_move(char* target, const char* source, uint64_t bytes, uint32_t threads) {
    static auto copiers = new CopyThreads;  // It is never destroyed, since its threads outlive static destructors.
    if (guarded([&] { copiers->move(target, source, bytes, threads); })) std::memcpy(target, source, bytes);
}

// Polls for the high half of `nanoseconds`, then sleeps for the low half. Returns VK_TIMEOUT if the work still runs.
EXPORT int pm_wait(Context* c, uint64_t id, uint64_t nanoseconds) {
    if (int failed = id == c->lastInBackground ? guarded([&] { c->submitter.finish(); }) : 0) return failed;
    shared_ptr<vk::UniqueFence> fence;
    {
        std::lock_guard guard(c->lock);
        for (auto& submission : c->running)
            if (submission.id == id) fence = submission.fence;
        for (auto& readback : c->readbacks)
            if (readback.id == id) fence = readback.fence;
    }
    auto waited = vk::Result::eSuccess;
    static std::atomic<uint32_t> waiters{0};
    waiters++;
    int result = !fence ? 0 : guarded([&] {
        using Clock = std::chrono::steady_clock;
        // A yield leaves this thread's caches cold, so it is only for when another may need the core.
        static const uint32_t cores = std::thread::hardware_concurrency();
        auto began = Clock::now();
        for (Clock::duration spent{}; spent < std::chrono::nanoseconds(nanoseconds >> 32); spent = Clock::now() - began) {
            if (c->device->getFenceStatus(**fence) == vk::Result::eSuccess) return;
            if (spent > std::chrono::milliseconds(1) && 4 * waiters > cores) std::this_thread::yield();
        }
        waited = c->device->waitForFences(**fence, true, uint32_t(nanoseconds));
    });
    waiters--;
    return result ? result : int(waited);
}
