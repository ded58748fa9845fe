// Stand-ins for the two Python functions that a trace runs at every layer and every operator: call_in_scope and
// note_launch. Each repeats what its Python function has asked to have remembered, and leaves all else to it.
//
// Everything here runs under the GIL. No destructor may call Python, which ends a daemon thread at exit by unwinding
// its stack without the GIL.
#include <new>
#include <utility>

#include "calls.hpp"
#include "export.hpp"
#include "python.hpp"

namespace {

using namespace pumice;
using namespace pumice::python;

constexpr size_t MAX_REMEMBERED = 1 << 14;

Object context, recordings, getFrame, ownFrames, generalCall, generalNote, forwardName;
Slot placeForward, placeIsTraced, placeNotes, placeOrigin, placeQueue, placeScope;
Slot scopeSite, queuePrograms, queueSerial;

// An entry owns its scope and its code, so that nothing else can come to have their addresses.
Calls& remembered = *new Calls;  // outlives the threads

int instructionOf(Object frame) {
    if (PyFrame_GetLasti) return PyFrame_GetLasti(frame);
    static Object name = PyUnicode_InternFromString("f_lasti");
    Object number = PyObject_GetAttr(frame, name);
    int instruction = number ? int(PyLong_AsLongLong(number)) : -1;
    Py_DecRef(number);
    return instruction;
}

Object codeOf(Object frame) { return borrowed(PyFrame_GetCode(frame)); }

Call callAt(Object frame, Object scope, Object module) { return {scope, module, codeOf(frame), instructionOf(frame)}; }

Call anywhereIn(Object code) { return {none, none, code, 0}; }

Object forget(Object, Object) {
    Calls old = std::exchange(remembered, {});  // first, since what is freed may run Python
    for (auto& [call, found] : old.entries) Py_DecRef(call.scope), Py_DecRef(call.code), Py_DecRef(found);
    return held(none);
}

Object remember(Object, const Object* arguments, ptrdiff_t) try {
    if (remembered.count >= MAX_REMEMBERED) Py_DecRef(forget(nullptr, nullptr));
    Object frame = arguments[0], scope = arguments[1], module = arguments[2], found = arguments[3];
    Call call = scope == none ? anywhereIn(codeOf(frame)) : callAt(frame, scope, module);
    if (remembered.add(call, found)) held(call.scope), held(call.code), held(found);
    return held(none);
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

// Borrowed. A thread keeps one Place for life, and a thread-local's attribute is slow to reach.
Object placeOfThread() {
    static uint64_t lastThread;
    static Object lastPlace;
    uint64_t thread = PyThreadState_GetID(PyThreadState_Get());
    while (!lastPlace || thread != lastThread) {
        Object place = PyObject_GetAttrString(context, "place");
        if (!place) return nullptr;
        lastThread = thread;
        replace(lastPlace, place);  // which may let another thread in
    }
    return lastPlace;
}

Object callInScope(Object, const Object* arguments, ptrdiff_t) {
    Object module = arguments[0], caller = arguments[1], positional = arguments[2], keywords = arguments[3];
    Object place = placeOfThread();
    if (!place) return nullptr;
    Object outer = placeScope(place), scope = nullptr;
    if (placeIsTraced(place) == yes) {
        scope = remembered.find(callAt(caller, outer, module));
    } else if (!PySet_Size(recordings)) {  // it is another thread that is traced
        scope = outer;
    }
    if (!scope) return PyObject_CallFunctionObjArgs(generalCall, module, caller, positional, keywords, nullptr);
    placeScope(held(place)) = held(scope);  // its reference to the outer one is ours until we put that back
    Object forward = PyObject_GetAttr(module, forwardName);
    Object result = forward ? PyObject_Call(forward, positional, keywords) : nullptr;
    Py_DecRef(forward);
    replace(placeScope(place), outer);
    Py_DecRef(place);
    return result;
}

// The site of the user's nearest frame, if that and each frame on the way have been remembered.
Object siteIn(Object scope) {
    Object frame = borrowed(PyObject_Call(getFrame, ownFrames, nullptr));
    for (; frame; frame = borrowed(PyFrame_GetBack(frame))) {
        Object code = codeOf(frame);
        if (!remembered.find(anywhereIn(code))) return remembered.find({scope, none, code, instructionOf(frame)});
    }
    return nullptr;
}

// Gives up the site.
bool note(Object place, Object queue, Object site, bool hasBackward) {
    ptrdiff_t at = PyList_Size(queuePrograms(queue));
    long long forward = PyLong_AsLongLong(placeForward(place));
    if (forward < 0 && !hasBackward) return !PyList_SetItem(placeNotes(place), at, site);
    long long serial = PyLong_AsLongLong(queueSerial(queue)) + at;
    Object origin = Py_BuildValue("NLL", site, serial, forward);
    if (!origin) return false;
    Object noted = forward < 0 ? held(site) : Py_BuildValue("OL", site, serial - forward);
    bool done = noted && !PyList_SetItem(placeNotes(place), at, noted);
    hasBackward ? replace(placeOrigin(place), origin) : Py_DecRef(origin);
    return done;
}

Object noteLaunch(Object, const Object* arguments, ptrdiff_t) {
    Object queue = arguments[0], hasBackward = arguments[1], place = placeOfThread();
    if (!place) return nullptr;
    if (placeIsTraced(place) != yes) return held(none);
    Object site = scopeSite(placeScope(place));
    if (site == none) site = siteIn(placeScope(place));
    if (!site || placeQueue(place) != queue) {
        return PyErr_Occurred() ? nullptr : PyObject_CallFunctionObjArgs(generalNote, queue, hasBackward, nullptr);
    }
    return note(place, queue, held(site), hasBackward == yes) ? held(none) : nullptr;
}

}  // namespace

// For engine/hooks/shortcuts.py, which calls the first two once.

EXPORT const char* pm_python_functions() { return FUNCTION_NAMES; }

EXPORT bool pm_link_python(void* const* addresses, Object theNone, Object theTrue, Object theContext,
                           Object recordingSet, Object Place, Object Scope, Object Queue) {
    if (context) return false;  // Pumice has been imported twice, and the first copy may still run
    python::link(addresses);
    none = theNone, yes = theTrue;
    context = held(theContext), recordings = held(recordingSet);
    forwardName = PyUnicode_InternFromString("forward");
    return placeForward.find(Place, "forward") && placeIsTraced.find(Place, "is_traced") &&
           placeNotes.find(Place, "notes") && placeOrigin.find(Place, "origin") && placeQueue.find(Place, "queue") &&
           placeScope.find(Place, "scope") && scopeSite.find(Scope, "site") && queuePrograms.find(Queue, "programs") &&
           queueSerial.find(Queue, "serial");
}

// Each of these makes the stand-in for the Python function that comes first.

EXPORT Object pm_shortcut_remember(Object) {
    static Method definition = method("remember", remember, FASTCALL);
    return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

EXPORT Object pm_shortcut_forget(Object) {
    static Method definition = method("forget", forget, NOARGS);
    return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

EXPORT Object pm_shortcut_note_launch(Object general, Object frameGetter, Object itsArguments) {
    static Method definition = method("note_launch", noteLaunch, FASTCALL);
    generalNote = held(general), getFrame = held(frameGetter), ownFrames = held(itsArguments);
    return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

EXPORT Object pm_shortcut_call_in_scope(Object general) {
    static Method definition = method("call_in_scope", callInScope, FASTCALL);
    generalCall = held(general);
    return PyCFunction_NewEx(&definition, nullptr, nullptr);
}
