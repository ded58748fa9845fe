"""Hooks that PyInstaller finds through an entry point, so that an app which imports Pumice freezes with no options."""

import os


def get_hook_dirs() -> list[str]:
    return [os.path.dirname(__file__)]
