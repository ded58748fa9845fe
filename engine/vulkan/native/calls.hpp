// A hash table from a call, at one instruction of Python code, to what was found for it. It is read a hundred times in
// a network's run, mostly from cold caches, so it is flat where std::unordered_map follows pointers.
#pragma once
#include <cstdint>
#include <vector>

#include "python.hpp"

namespace pumice {

struct Call {
    python::Object scope, module, code;
    int instruction;
};

class Calls {
public:
    struct Entry {
        Call call;
        python::Object found;  // null in a free entry
    };

    std::vector<Entry> entries;
    size_t count = 0;

    python::Object find(const Call& call) { return count ? at(call).found : nullptr; }

    // False if the call is there already.
    bool add(const Call& call, python::Object found) {
        if (find(call)) return false;
        if (2 * count >= entries.size()) {
            std::vector<Entry> old(entries.empty() ? 64 : 2 * entries.size());
            old.swap(entries);
            for (const Entry& entry : old) {
                if (entry.found) at(entry.call) = entry;
            }
        }
        at(call) = {call, found};
        count++;
        return true;
    }

private:
    Entry& at(const Call& call) {
        auto word = [](python::Object object) { return uint64_t(reinterpret_cast<uintptr_t>(object)); };
        uint64_t mixed = word(call.scope) * 31 + word(call.module) * 7 + word(call.code) + call.instruction;
        for (size_t i = mixed * 0x9e3779b97f4a7c15 >> 40;; i++) {
            Entry& entry = entries[i & (entries.size() - 1)];
            const Call& its = entry.call;
            bool same = its.scope == call.scope && its.module == call.module && its.code == call.code;
            if (!entry.found || (same && its.instruction == call.instruction)) return entry;
        }
    }
};

}  // namespace pumice
