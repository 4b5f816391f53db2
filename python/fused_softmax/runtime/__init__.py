"""Allocates the outputs of a kernel and launches it. Nothing here knows of autograd."""
