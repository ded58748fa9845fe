"""The operators, one family in each module."""
