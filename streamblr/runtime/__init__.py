"""Threads, locks and compilation: how work runs, and nothing about what it computes."""
