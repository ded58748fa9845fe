// Threads that share a large memcpy, since one core moves far less than the bus to the device does.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace pumice {

// The threads sleep between copies. The caller copies pieces too, so it never waits for a thread to wake.
class CopyThreads {
    static constexpr uint64_t PIECE = 128 << 10;
    // A transfer is several copies in a row, so a thread stays awake for this long after each.
    static constexpr std::chrono::microseconds LINGER{200};

    struct Copy {
        char* target;
        const char* source;
        uint64_t bytes;
        std::atomic<uint64_t> taken{0}, done{0};

        void work() {
            for (uint64_t at; (at = taken.fetch_add(PIECE)) < bytes;) {
                uint64_t size = std::min(PIECE, bytes - at);
                std::memcpy(target + at, source + at, size);
                done += size;
            }
        }
    };

    std::mutex lock;
    std::condition_variable called;
    std::shared_ptr<Copy> latest;
    uint32_t started = 0;
    std::atomic<uint32_t> wanted{0};  // how many more may join the latest copy

    void serve() {
        for (;;) {
            auto until = std::chrono::steady_clock::now() + LINGER;
            while (!wanted && std::chrono::steady_clock::now() < until) continue;
            std::unique_lock guard(lock);
            // A plain wait needs GCC 12's libstdc++, which would shut the wheel out of manylinux_2_34.
            while (!wanted) called.wait_for(guard, std::chrono::hours(1));
            auto copy = latest;
            wanted--;
            guard.unlock();
            copy->work();
        }
    }

   public:
    void move(char* target, const char* source, uint64_t bytes, uint32_t threads) {
        auto copy = std::make_shared<Copy>();
        copy->target = target, copy->source = source, copy->bytes = bytes;
        {
            std::lock_guard guard(lock);
            try {
                for (; started + 1 < threads; started++) std::thread([this] { serve(); }).detach();
            } catch (const std::system_error&) {  // The threads that did start are enough.
            }
            latest = copy, wanted = threads - 1;
        }
        called.notify_all();
        copy->work();
        for (uint32_t turn = 0; copy->done < bytes; turn++)
            if (turn > 1 << 16) std::this_thread::yield();
    }
};

}  // namespace pumice
