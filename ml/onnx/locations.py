"""The module and the source line that a node was exported from, where PyTorch's exporters have noted them."""

from __future__ import annotations

import functools
import re
from typing import Any

from pumice.engine.hooks.locations import QuotedFile, named

# The present exporter lists the outermost frame first, as Python does. The TorchScript one lists it last.
_FRAME = re.compile(r'^ *File "([^"\n]+)", line (\d{1,9}), in (\S+)(?:\n {4}(.*))?', re.MULTILINE)
_TORCHSCRIPT_FRAME = re.compile(r"^([^\n]+)\((\d{1,9})\): (\S+)()$", re.MULTILINE)
_IN_TORCH = re.compile(r"(^|[\\/])torch[\\/](nn|_\w+|jit|onnx|fx|export|utils|autograd|amp|functional)\b|^<eval_with")


class NodeName(str):
    """A node's name, with where it came from. The nodes that it is rewritten into take its name, and so this too."""

    module = ""
    line: tuple[str, int, str] | None = None  # the file, the line's number and the function


def located(name: str, node: Any) -> str:
    """The name of a NodeProto. The TorchScript exporter writes the module's path into the name itself."""
    if not (node.metadata_props or node.doc_string):
        return name
    notes, made = {entry.key: entry.value for entry in node.metadata_props}, NodeName(name)
    made.module = _module(str(notes.get("namespace", "")))
    made.line = _line(str(notes.get("pkg.torch.onnx.stack_trace") or node.doc_string))
    return made


def _module(namespace: str) -> str:
    """From a text such as ": models.Net/head: torch.nn.Linear/linear: aten.linear.default"."""
    scopes = [scope.partition(": ") for scope in namespace.split("/")[:-1]]
    if not scopes or not namespace.isprintable():
        return ""
    root = scopes[0][2].rpartition(".")[2] if not scopes[0][0] else ""
    return ".".join(filter(None, (root, scopes[-1][0])))


@functools.lru_cache(maxsize=256)
def _line(stack: str) -> tuple[str, int, str] | None:
    """The innermost line that is not PyTorch's own, if there is one."""
    frames = _FRAME.findall(stack)[::-1] or _TORCHSCRIPT_FRAME.findall(stack)
    frames = [one for one in frames if not _IN_TORCH.search(one[0])] or frames
    if not frames or not frames[0][0].isprintable():
        return None
    file, line, function, text = frames[0]
    return QuotedFile(file, text.strip()), int(line), function


def entered(name: str) -> named:
    """Inside the block, a trace gives each dispatch the node's module path, name and source line."""
    if not isinstance(name, NodeName):
        return named(name)
    return named(f"{name.module}.{name}" if name.module else name, name.line)


def described(name: str) -> str:
    """For a message."""
    module, line = getattr(name, "module", ""), getattr(name, "line", None)
    return repr(name) + (f" of {module}" if module else "") + (f" at {line[0]}:{line[1]}" if line else "")
