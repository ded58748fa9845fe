"""The operators, one family in each module. A module's `__all__` is what `pumice` exports from it."""
