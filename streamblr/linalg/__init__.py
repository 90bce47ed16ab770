"""Cholesky factors and their updates. Triangles are upper, everywhere."""
