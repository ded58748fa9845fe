// A thread that does one job at a time, while its caller goes on.
#pragma once
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace pumice {

class Background {
    std::mutex lock;  // held while the job runs
    std::condition_variable called;
    std::function<void()> job;
    bool isNew = false, isClosing = false;
    std::thread thread;

    void serve() {
        for (std::unique_lock guard(lock); !isClosing;) {
            if (!std::exchange(isNew, false) || !job) {
                called.wait_for(guard, std::chrono::hours(1));  // As in copy_threads.hpp, a plain wait is too new.
                continue;
            }
            try {
                job(), job = nullptr;
            } catch (...) {  // The job stays, so `finish` tries it again, and has a caller to tell.
            }
        }
    }

   public:
    // The last job must be finished.
    void start(std::function<void()> next) {
        if (!thread.joinable()) thread = std::thread([this] { serve(); });
        std::unique_lock guard(lock);
        job = std::move(next), isNew = true;
        guard.unlock(), called.notify_one();
    }

    // Waits for the job, or does it if the thread has not. One that throws stays for the next try.
    void finish() {
        std::lock_guard guard(lock);
        if (job) job(), job = nullptr;
    }

    ~Background() {
        std::unique_lock guard(lock);
        isClosing = true;
        guard.unlock(), called.notify_one();
        if (thread.joinable()) thread.join();
    }
};

}  // namespace pumice
