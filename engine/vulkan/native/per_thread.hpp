// Use `thread_local T& name = perThread<T>();` where T has a destructor. There is one object for each T.
#pragma once
#ifdef __MINGW32__
#include <cxxabi.h>
extern "C" void* __dso_handle;
#endif

namespace pumice {

template <typename T>
T& perThread() {
#ifdef __MINGW32__
    // MinGW frees a thread's variables before it runs their destructors, so the object lives on the heap.
    auto one = new T();
    abi::__cxa_thread_atexit([](void* made) { delete static_cast<T*>(made); }, one, &__dso_handle);
    return *one;
#else
    thread_local T one;
    return one;
#endif
}

}  // namespace pumice
