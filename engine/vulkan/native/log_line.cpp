// The stand-in for traces.log.line, which runs at each submit of a trace. See engine/hooks/shortcuts.py.
#include <array>
#include <charconv>
#include <new>
#include <string>

#include "export.hpp"
#include "python.hpp"

namespace {

using namespace pumice::python;

constexpr auto CRC_OF_BYTE = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
        table[byte] = crc;
    }
    return table;
}();

uint32_t crc32(const std::string& content) {
    uint32_t crc = ~0u;
    for (unsigned char byte : content) crc = crc >> 8 ^ CRC_OF_BYTE[(crc ^ byte) & 255];
    return ~crc;
}

void addNumber(std::string& text, long long number) {
    char digits[24];
    text.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr - digits);
}

Object line(Object, const Object* arguments, ptrdiff_t) try {
    std::string text;
    text.reserve(256);
    text += "{\"device\":";
    arguments[0] == none ? void(text += "null") : addNumber(text, PyLong_AsLongLong(arguments[0]));
    text += ",\"time\":";
    addNumber(text, PyLong_AsLongLong(arguments[1]) / 1000);
    text += "e-6,\"events\":[";
    for (ptrdiff_t i = 0, count = PyList_Size(arguments[2]), size; i < count; i++) {
        const char* event = PyUnicode_AsUTF8AndSize(PyList_GetItem(arguments[2], i), &size);
        if (!event) return nullptr;
        text.append(i > 0, ',').append(event, size);
    }
    text += "]}";
    uint32_t crc = crc32(text);
    text += ' ';
    for (int shift = 28; shift >= 0; shift -= 4) text += "0123456789abcdef"[crc >> shift & 15];
    text += '\n';
    return PyBytes_FromStringAndSize(text.data(), text.size());
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

}  // namespace

EXPORT Object pm_shortcut_log_line(Object) {
    static Method definition = method("line", line, FASTCALL);
    return PyCFunction_NewEx(&definition, nullptr, nullptr);
}
