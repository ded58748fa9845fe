// What the bridge keeps for one open device.
#pragma once
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>

#include "vulkan_host.hpp"

namespace pumice {

using std::make_shared;
using std::shared_ptr;
using std::vector;

constexpr uint64_t COPY = 0;
constexpr uint32_t PUSH_BYTES = 128;
constexpr auto STORAGE = vk::DescriptorType::eStorageBuffer;

// How a stream is timed. The last is cheaper, but right only where a barrier holds back the whole pipeline.
enum Timing : uint32_t { UNTIMED, AFTER_COMMANDS, AFTER_BARRIERS };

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
    uint32_t queryCapacity = 0, stamps = 0;  // if timed, one at the start and one after each command
    std::string barriers;                    // for each command, '1' if a barrier precedes it
    vector<uint64_t> key;                    // while it is kept: the entries, with each program's number
};

struct Program {
    uint64_t number = 0;  // which, unlike its address, no later program has
    uint64_t slots = 0;
    vector<Command> commands;
    // A baked stream has these instead. A timed recording cannot run again until its timestamps have been read.
    vector<uint64_t> stream;
    shared_ptr<Recording> baked;
    vector<shared_ptr<Recording>> timed;
};

// What a timed submission ran, and when.
struct Times {
    struct Entry {
        uint32_t stamp, commands;  // the one before it, and how many follow
    };
    vector<Entry> entries;  // a baked stream counts as those in it
    vector<std::pair<uint32_t, uint32_t>> starts;  // for each program in the stream, the entries and commands before it
    vector<const Recording*> recordings;
    vector<uint64_t> stamps;
    std::string barriers;
};

struct Submission {
    uint64_t ticket;
    shared_ptr<vk::UniqueFence> fence;
    vector<shared_ptr<Recording>> transient, baked;
    std::unique_ptr<Times> times;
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
    vector<shared_ptr<Recording>> spareRecordings, keptRecordings;  // the latter with the last used first
    std::deque<size_t> sightings;                                   // hashes of the last keys that were not kept
    vector<uint64_t> key;                                           // here to save its allocation
    std::map<uint64_t, std::unique_ptr<Times>> times;  // by ticket, until they are asked for
    vector<shared_ptr<vk::UniqueFence>> spareFences;
    std::deque<Submission> running;
    uint64_t tickets = 0, programsMade = 0;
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

using Words = const uint64_t*;
inline Program* programAt(Words entry) { return reinterpret_cast<Program*>(*entry); }
inline bool isBaked(Words entry) { return *entry != COPY && !programAt(entry)->stream.empty(); }
inline Words nextEntry(Words entry) { return entry + (*entry == COPY ? 4 : 1 + programAt(entry)->slots); }
inline uint32_t commandsIn(Words entry) { return *entry == COPY ? 1 : uint32_t(programAt(entry)->commands.size()); }

}  // namespace pumice
