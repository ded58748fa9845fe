// Use `thread_local T& name = perThread<T>();` where T has a destructor. There is one object for each T.
#pragma once
#ifdef __MINGW32__
#include <pthread.h>
#endif

namespace pumice {

template <typename T>
T& perThread() {
#ifdef __MINGW32__
    // MinGW frees a thread's variables before it runs their destructors, so the object lives on the heap.
    // __cxa_thread_atexit is no use either: it takes Windows' loader lock, and deadlocks when two threads end at once.
    static const pthread_key_t key = [] {
        pthread_key_t made;
        pthread_key_create(&made, [](void* one) { delete static_cast<T*>(one); });
        return made;
    }();
    auto one = new T();
    pthread_setspecific(key, one);
    return *one;
#else
    thread_local T one;
    return one;
#endif
}

}  // namespace pumice
