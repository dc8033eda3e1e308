"""Plots the loss, gradient norm and speed of one or more runs, or passes their metrics on to TensorBoard."""
