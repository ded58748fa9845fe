"""Makes docs/api.md from the exports' docstrings, and docs/operators.md from the contracts. Run scripts/update-docs."""

import argparse
import dataclasses
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import pumice as pm
from pumice.engine.ir.contract import CONTRACTS, Contract
from pumice.ml import load_contracts
from pumice.ml.core.autograd import Rule
from pumice.ml.pointwise import Elementwise

DOCS = Path(__file__).parent.parent / "docs"
NOTICE = "<!-- Made by scripts/update-docs. Edit the source, not this page. -->"

# Each section of the reference, with the modules that define what is in it.
SECTIONS = {
    "Devices and errors": "devices engine errors shaderc",
    "Matrices": "matrix creation noise sampling copies parts indexing ordering sequences images",
    "Gradients and capture": "autograd capture",
    "Convolutions and products": "convolution volumes products contraction attention",
    "Pooling, resizing and padding": "pooling resize warping padding",
    "Elementwise": "arithmetic logic activations",
    "Norms and losses": "norms softmax losses",
    "Models and kernels": "weights models onnx from_torch tiled custom",
    "Traces and the self-test": "record api selftest",
}
# These classes have other members too, which are the library's own.
MEMBERS = {"Engine": ("close", "synchronize", "memory", "tune")}
NOT_CALLED = ("Matrix", "Trace", "Optimizer")  # users get their instances in other ways


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def own_doc(thing: Any) -> str:
    text = (vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__) or ""
    made_by_dataclass = inspect.isclass(thing) and text.startswith(f"{thing.__name__}(")
    return "" if made_by_dataclass else inspect.cleandoc(text)


def signature(thing: Any) -> str:
    """With no annotations, which each Python and each NumPy spells in its own way."""
    shown = []
    for one in inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters.values():
        default = one.default
        if default is not one.empty and not isinstance(default, int | float | str | tuple | None):
            default = _Shown("...")
        if one.name not in ("self", "cls"):
            shown.append(one.replace(annotation=one.empty, default=default))
    return str(inspect.Signature(shown))


def paragraphs(text: str) -> Iterator[str]:
    for part in filter(None, text.split("\n\n")):
        yield f"```pycon\n{part}\n```" if part.startswith(">>>") else part


def cell(text: str) -> str:
    """The prose of a docstring, on one line of a table."""
    return " ".join(text.partition(">>>")[0].split()).replace("|", "\\|").replace("*", "\\*")


def table(heads: str, rows: list[list[str]]) -> str:
    lines = [heads.split(", "), ["---"] * len(heads.split(", ")), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def members(kind: type) -> list[list[str]]:
    rows = []
    for name in MEMBERS.get(kind.__name__) or vars(kind):
        member = getattr(kind, name, None)
        if name == "__call__" and own_doc(member):
            rows.append([f"`{signature(member)}`", cell(own_doc(member))])
        elif not name.startswith("_") and (isinstance(member, property) or inspect.isroutine(member)):
            called = "" if isinstance(member, property) else signature(member)
            rows.append([f"`{name}{called}`", cell(own_doc(member))])
    return rows


def link(name: str, page: str = "") -> str:
    """`matrix` comes after `Matrix`, and a heading that repeats gets a number."""
    repeats = name.islower() and name.capitalize() in pm.__all__
    return f"[{name}]({page}#{name.lower()}{'-1' * repeats})"


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    if is_error:
        yield f"A `{thing.__base__.__name__}`."
    elif thing.__name__ not in NOT_CALLED:
        yield f"`pm.{name}{signature(thing)}`"
    yield from paragraphs(own_doc(thing))
    if inspect.isclass(thing) and (rows := members(thing)):
        yield table("Member, Meaning", rows)


def exports(module: ModuleType) -> list[tuple[str, Any]]:
    own = [name for name, thing in vars(module).items() if getattr(thing, "__module__", None) == module.__name__]
    names = getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]
    return [(name, getattr(module, name)) for name in sorted(names, key=lambda name: (name.lower(), name))]


def namespace(prefix: str, module: ModuleType) -> Iterator[str]:
    """A table of its callables, since most are what PyTorch has under that name; then its base classes."""
    things = exports(module)
    bases = [(name, thing) for name, thing in things if name in ("Module", "Optimizer", "GradScaler")]
    rest = [(name, thing) for name, thing in things if callable(thing) and (name, thing) not in bases]
    yield f"## pm.{prefix}"
    yield table("Call, Meaning", [[f"`{name}{signature(thing)}`", cell(own_doc(thing))] for name, thing in rest])
    for name, thing in bases:
        yield from entry(f"{prefix}.{name}", thing)
    for name, thing in things:
        if inspect.ismodule(thing):
            yield from namespace(f"{prefix}.{name}", thing)


def api_page() -> Iterator[str]:
    homes = {module: title for title, modules in SECTIONS.items() for module in modules.split()}
    sections: dict[str, list[str]] = {title: [] for title in (*SECTIONS, "Others")}
    for name, thing in exports(pm):
        if not inspect.ismodule(thing):
            sections[homes.get(thing.__module__.rpartition(".")[2], "Others")].append(name)
    sections = {title: names for title, names in sections.items() if names}
    yield "# API reference"
    yield NOTICE
    yield "All that `import pumice as pm` gives. What is not on this page may change in any release."
    index = [[title, ", ".join(map(link, names))] for title, names in sections.items()]
    yield table("Topic, Names", [*index, ["Training", "[nn](#pmnn), [optim](#pmoptim)"]])
    for title, names in sections.items():
        yield f"## {title}"
        for name in names:
            yield from entry(name, getattr(pm, name))
    for name, thing in exports(pm):
        if inspect.ismodule(thing):
            yield from namespace(name, thing)


def contract_row(contract: type[Contract]) -> list[str]:
    functions = {sample.function: None for sample in (contract.samples() if "samples" in vars(contract) else ())}
    if inspect.isfunction(namesake := getattr(pm, contract.name, None)):
        functions = {namesake: None, **functions}
    calls = [
        link(name, "api.md") if getattr(pm, name, None) is function else f"`Matrix.{name}`"
        for function in functions
        if getattr(pm, name := function.__name__, None) is function or hasattr(pm.Matrix, name)
    ]
    method, missing = ("gradient", Elementwise) if issubclass(contract, Elementwise) else ("backward", Rule)
    has_reference = hasattr(contract, "reference")
    has_gradient = getattr(contract, method, None) not in (None, getattr(missing, method))
    forward, is_backward, _ = contract.name.partition("_backward")
    meanings = [own_doc(namesake) if namesake in functions else "", own_doc(contract), *map(own_doc, functions)]
    meaning = next(filter(None, meanings), f"For the gradient of `{forward}`." if is_backward else "")
    return [
        f"`{contract.name}` {contract.version}",
        cell(meaning.partition("\n\n")[0]),
        ", ".join(calls),
        ", ".join(field.name for field in dataclasses.fields(contract)),
        "yes" if has_gradient else "",
        "depends on its fields" if isinstance(contract.fusion, property) else contract.fusion or "",
        f"{contract.tolerance:g}" if has_reference else "",
    ]


def operators_page() -> Iterator[str]:
    families = defaultdict(list)
    load_contracts()
    for _, contract in sorted(CONTRACTS.items()):
        families[contract.__module__].append(contract)
    yield "# Operators"
    yield NOTICE
    yield (
        f"Everything that Pumice runs on a device is one of these {len(CONTRACTS)} contracts, and traces show them by\n"
        "these names. Views, such as `reshape`, `permute` and slices, run nothing and have no contract."
    )
    yield table(
        "Column, Meaning",
        [
            ["Contract", "Its name and version. A trace replays only on the same version."],
            ["Reached by", "Public calls that run it. Others serve gradients, operators, optimizers and ONNX."],
            [
                "Fusion",
                "In a capture, pointwise contracts fuse with each other and into the store of a fusion root. "
                "A convolution reads a join's inputs where they are.",
            ],
            [
                "Tolerance",
                "An element may differ from the float64 reference by (tolerance + √terms) × ε × the magnitude that it "
                "was computed from, and one rounding on store. ε is float32's, or float64's for float64.",
            ],
        ],
    )
    for module, contracts in sorted(families.items()):
        yield f"## {module.rpartition('.')[2].replace('_', ' ').capitalize()}"
        path = module.removeprefix("pumice.").replace(".", "/") + ".py"
        yield f"In [{path}](../{path})."
        heads = "Contract, Meaning, Reached by, Attributes, Gradient, Fusion, Tolerance"
        yield table(heads, list(map(contract_row, contracts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a page is out of date")
    options = parser.parse_args()
    for name, parts in (("api.md", api_page()), ("operators.md", operators_page())):
        path, text = DOCS / name, "\n\n".join(parts) + "\n"
        if not options.check:
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            sys.exit(f"docs/{name} is out of date. Run scripts/update-docs.")


if __name__ == "__main__":
    main()
