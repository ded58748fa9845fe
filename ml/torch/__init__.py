"""The front end for PyTorch: `from_torch`, and the back end of `torch.compile`.

PyTorch traces a module (export, backend, tracing), and its graph becomes plain data (translate, graph). Running that
calls a function from aten/ for each operator, on the tape or into a capture (program, model). Only export, backend,
tracing and translate import PyTorch.
"""
