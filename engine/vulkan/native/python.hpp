// The part of CPython's C API that the stand-ins use. Python hands over each function's address, so the build needs
// neither its headers nor its library, and the result serves every version. All is of the stable ABI but the two
// getters PyFrame_GetBack and PyFrame_GetLasti, of which Python 3.10 lacks the second.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace pumice::python {

using Object = struct Opaque*;

struct Method {  // PyMethodDef
    const char* name;
    void (*function)();
    int flags;
    const char* doc;
};

struct Member {  // PyMemberDef
    const char* name;
    int type;
    ptrdiff_t offset;
    int flags;
    const char* doc;
};

constexpr int NOARGS = 4, FASTCALL = 0x80, TP_MEMBERS = 72;

#define PYTHON_FUNCTIONS(X)                                      \
    X(Object, Py_BuildValue, const char*, ...)                   \
    X(void, Py_DecRef, Object)                                   \
    X(void, Py_IncRef, Object)                                   \
    X(Object, PyBytes_FromStringAndSize, const char*, ptrdiff_t) \
    X(Object, PyCFunction_NewEx, Method*, Object, Object)        \
    X(Object, PyErr_NoMemory, void)                              \
    X(Object, PyErr_Occurred, void)                              \
    X(Object, PyFrame_GetBack, Object)                           \
    X(Object, PyFrame_GetCode, Object)                           \
    X(int, PyFrame_GetLasti, Object)                             \
    X(Object, PyList_GetItem, Object, ptrdiff_t)                 \
    X(int, PyList_SetItem, Object, ptrdiff_t, Object)            \
    X(ptrdiff_t, PyList_Size, Object)                            \
    X(long long, PyLong_AsLongLong, Object)                      \
    X(Object, PyObject_Call, Object, Object, Object)             \
    X(Object, PyObject_CallFunctionObjArgs, Object, ...)         \
    X(Object, PyObject_GetAttr, Object, Object)                  \
    X(Object, PyObject_GetAttrString, Object, const char*)       \
    X(ptrdiff_t, PySet_Size, Object)                             \
    X(void*, PyThreadState_Get, void)                            \
    X(uint64_t, PyThreadState_GetID, void*)                      \
    X(void*, PyType_GetSlot, Object, int)                        \
    X(const char*, PyUnicode_AsUTF8AndSize, Object, ptrdiff_t*)  \
    X(Object, PyUnicode_InternFromString, const char*)

#define DECLARE(result, name, ...) inline result (*name)(__VA_ARGS__);
PYTHON_FUNCTIONS(DECLARE)
#undef DECLARE

#define SPELL(result, name, ...) #name " "
constexpr const char* FUNCTION_NAMES = PYTHON_FUNCTIONS(SPELL);
#undef SPELL

// The addresses are in the order of FUNCTION_NAMES.
inline void link(void* const* addresses) {
#define LINK(result, name, ...) name = reinterpret_cast<decltype(name)>(*addresses++);
    PYTHON_FUNCTIONS(LINK)
#undef LINK
}

inline Object none, yes;  // None and True

template <typename Function>
Method method(const char* name, Function* function, int flags) {
    return {name, reinterpret_cast<void (*)()>(function), flags, nullptr};
}

inline Object held(Object object) {
    Py_IncRef(object);
    return object;
}

// Of a new reference to something that has another owner, or of a null.
inline Object borrowed(Object object) {
    Py_DecRef(object);
    return object;
}

// Takes over the value's reference.
inline void replace(Object& variable, Object value) {
    Object old = variable;
    variable = value;
    Py_DecRef(old);
}

// An attribute in a class's __slots__, reached as the interpreter does. PyObject_GetAttr is far slower.
class Slot {
    ptrdiff_t offset = 0;

public:
    bool find(Object type, const char* name) {
        for (auto* member = static_cast<Member*>(PyType_GetSlot(type, TP_MEMBERS)); member && member->name; member++) {
            if (!std::strcmp(member->name, name)) offset = member->offset;
        }
        return offset;
    }

    Object& operator()(Object owner) const {
        return *reinterpret_cast<Object*>(reinterpret_cast<char*>(owner) + offset);
    }
};

}  // namespace pumice::python
