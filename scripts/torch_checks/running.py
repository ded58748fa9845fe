"""What the checks share: their processes, and how an error is shown."""

import argparse
import multiprocessing
import sys
import traceback
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import torch


def workers(options: argparse.Namespace) -> Executor:
    """Forked workers need not import the libraries again. This process must not have opened a device."""
    if options.jobs == 1:
        return ThreadPoolExecutor(1)
    start = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    return ProcessPoolExecutor(options.jobs, start, torch.set_num_threads, (1,))


def said(error: Exception, options: argparse.Namespace) -> str:
    if options.verbose:
        traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:330]}"
