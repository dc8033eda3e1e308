"""The parts of megatrain that are written in Python.

`megatrain.prepare` turns a user's files into token files, and `megatrain.plot` draws the metrics of runs. Each has a
program of its own, and neither imports the other. This module imports nothing, so that a program needs only the
third-party packages that its own work needs.
"""
