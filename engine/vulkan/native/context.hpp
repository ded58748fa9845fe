// What the bridge keeps for one open device.
#pragma once
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "background.hpp"
#include "kompute_adapter.hpp"

namespace pumice {

using std::make_shared;
using std::shared_ptr;
using std::vector;

constexpr uint64_t COPY = 0;
constexpr uint32_t PUSH_BYTES = 128;
constexpr auto STORAGE = vk::DescriptorType::eStorageBuffer;

// Where timestamps are taken. AFTER_BARRIERS is cheaper, but only right where a barrier drains the whole pipeline.
enum Timing : uint32_t { UNTIMED, AFTER_COMMANDS, AFTER_BARRIERS };

struct Pipeline {
    vector<uint32_t> counts;  // descriptors in each binding
    vk::UniqueDescriptorSetLayout setLayout;
    vk::UniquePipelineLayout layout;
    CompiledPipeline compiled;
};

// Of the bytes of a Range, a command touches only `width` in every `pitch`, from byte `first` on. A pitch of 0 means all.
struct Stripes {
    uint32_t first, width, pitch;
};

struct Range {
    uint64_t slot, offset, bytes, written;
    Stripes stripes = {};
};

struct Command {
    const Pipeline* pipeline;  // none for a copy from the first range to the second
    uint32_t groups[3];
    uint32_t rowsAtOnce;  // unless 0, the most rows of workgroups in one submit
    unsigned char push[PUSH_BYTES];
    vector<Range> ranges;
};

// Command buffers, with the descriptor sets and timestamps that they refer to. There are several only if a long
// dispatch was cut into parts, and then each goes to the queue in a submit of its own.
struct Recording {
    vector<Commands> owners;
    vector<vk::CommandBuffer> buffers;
    vector<vk::UniqueDescriptorPool> pools;
    vk::UniqueQueryPool queries;
    uint32_t queryCapacity = 0, stamps = 0;  // if timed, one at the start and one after each command
    std::string barriers;                    // for each command, '1' if a barrier precedes it
    vector<uint64_t> key;                    // if it is cached: its stream, with numbers for the programs
};

struct Program {
    uint64_t number = 0;  // Unlike its address, this is never given to a later program.
    uint64_t slots = 0;
    vector<Command> commands;
    // A recorded program has these instead of commands. It may need several timed recordings, because each cannot run
    // again until its timestamps have been read.
    vector<uint64_t> stream;
    shared_ptr<Recording> untimed;
    vector<shared_ptr<Recording>> timed;
};

// What a timed submission ran, and when.
struct Times {
    struct Entry {
        uint32_t stamp, commands;  // the index of the timestamp before it, and its number of commands
    };
    vector<Entry> entries;  // A recorded program counts as the entries in it.
    vector<std::pair<uint32_t, uint32_t>> starts;  // for each program in the stream, the entries and commands before it
    vector<const Recording*> recordings;
    vector<uint64_t> stamps;
    std::string barriers;
};

struct Submission {
    uint64_t id;
    shared_ptr<vk::UniqueFence> fence;
    vector<shared_ptr<Recording>> transient, lasting;  // The latter belong to recorded programs.
    std::unique_ptr<Times> times;
};

// A copy on the transfer queue. It can be used again once its fence is signalled, and no thread holds that.
struct Readback {
    Commands commands;
    shared_ptr<vk::UniqueFence> fence;
    uint64_t id = 0;
};

// The device is a base class, and the first, so that it is destroyed after everything that was made from it.
struct DeviceOwner {
    vk::UniqueDevice owner;
};

struct Context : DeviceOwner, Handles {
    uint32_t timestampBits;
    uint64_t clock = 0;  // the latest timestamp, widened to 64 bits
    vk::UniquePipelineCache cache;
    vector<Block> blocks;
    Block placeholder;  // for `compile`
    std::deque<Pipeline> pipelines;
    std::map<Program*, std::unique_ptr<Program>> programs;
    vector<shared_ptr<Recording>> spareRecordings, keptRecordings;  // The most recently used is first.
    std::deque<size_t> sightings;                                   // hashes of recent streams that were seen once
    vector<uint64_t> key;                                           // scratch space
    std::map<uint64_t, std::unique_ptr<Times>> times;  // by submission id, until they are asked for
    vector<shared_ptr<vk::UniqueFence>> spareFences;
    std::deque<Submission> running;
    Handles transfers;  // with the transfer queue, if there is one
    std::deque<Readback> readbacks;
    uint64_t lastSubmission = 0, lastReadback = 1ull << 63, programsMade = 0;
    std::mutex lock;  // guards pipelines, running and readbacks
    std::atomic<uint64_t> lastInBackground{0};
    Background submitter;  // It is last, so that it stops before anything that it uses is destroyed.

    vk::Buffer buffer(uint64_t address) { return blocks.at(address >> 32).buffer; }
};

using Words = const uint64_t*;
inline Program* programAt(Words entry) { return reinterpret_cast<Program*>(*entry); }
inline bool isRecorded(Words entry) { return *entry != COPY && !programAt(entry)->stream.empty(); }
inline Words nextEntry(Words entry) { return entry + (*entry == COPY ? 4 : 1 + programAt(entry)->slots); }
inline uint32_t commandsIn(Words entry) { return *entry == COPY ? 1 : uint32_t(programAt(entry)->commands.size()); }

}  // namespace pumice
