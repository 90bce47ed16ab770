"""Every size at which one kernel gives way to another.

They read shapes and conditioning, never the clock or the machine's load, so the same rows always take the same path.
"""

import math

# Most columns of a triangle for which LAPACK's cost per call outweighs its arithmetic.
SMALL_TRIANGLE = 48
# Fewest small triangles in a stack that pay for loading Numba.
MANY_TRIANGLES = 256
# Most columns of such triangles at which Jacobi rotations find singular values sooner than LAPACK.
JACOBI_COLUMNS = 20
# A block update of a large triangle leaves out rows of zeros when the rest number less than this share of its size.
SPARSE_ROW_SHARE = 1 / 3

# Fewest rows for each column at which B'B is tried before Householder reflections.
GRAM_ROWS_PER_COLUMN = 2
# Least rows times columns squared at which B'B and its checks cost less than reflections.
GRAM_FLOPS = 120_000
# Largest squared norm of a trusted column of the scaled R^-1. B'B then costs at most one digit more than QR.
GRAM_AMPLIFICATION = 128.0
# Smallest norm of a column whose squares keep their digits in B'B.
GRAM_SMALLEST_NORM = 1e-120
# Most rounds of B'B on residuals, after which reflections are cheaper.
GRAM_ROUNDS = 3
# Most residuals formed at once, so that they stay in cache.
RESIDUAL_VALUES = 1 << 17
# Most combinations of levels in the one table from which several categories take their sums.
TABLE_CELLS = 1 << 15
# Most categories in that table, each of which is an axis.
TABLE_TERMS = 15

# Most columns at which one compiled pass over all groups beats a factorisation for each.
STACKED_GROUP_COLUMNS = 64
# Mean rows of a group from which a factorisation for each wins at any width.
STACKED_GROUP_ROWS = 2_000
# Most rows of a group that the compiled pass reflects at once, so that they stay in cache.
SLAB_ROWS = 128
# Most cells of a stack that are worked on at once, so that the temporary arrays stay small.
SLICE_CELLS = 1 << 19
# The same for small triangles.
SMALL_SLICE_CELLS = 1 << 17
# Most cells of a stack of wide triangles that is held as squares.
UNPACKED_CELLS = 1 << 23
# Fewest triangles in a stack that is packed. With fewer, the work on one of them takes as much memory as is saved.
FEWEST_PACKED = 16


def is_held_packed(count: int, width: int) -> bool:
    """Narrow triangles are never packed, since a call for each would cost more than its arithmetic."""
    return width > SMALL_TRIANGLE and count >= FEWEST_PACKED and count * width**2 > UNPACKED_CELLS


def slices_of_stack(count: int, width: int) -> list[slice]:
    """Even slices of so many triangles."""
    parts = min(count, -(-count * width**2 // SLICE_CELLS))
    if count and width <= SMALL_TRIANGLE:  # as few as stay in cache, but enough for the compiled kernels
        parts = max(1, count // max(MANY_TRIANGLES, SMALL_SLICE_CELLS // max(width, 1) ** 2))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def is_large_stack(shape: tuple[int, ...]) -> bool:
    """Whether triangles of shape (..., k, k) are many and small enough for the compiled kernels."""
    return 0 < shape[-1] <= SMALL_TRIANGLE and math.prod(shape[:-2]) >= MANY_TRIANGLES


def factors_groups_at_once(rows: int, width: int, groups: int) -> bool:
    """Whether a block's groups go through one compiled pass."""
    return width <= STACKED_GROUP_COLUMNS and rows < groups * STACKED_GROUP_ROWS


def panel_columns(size: int) -> int:
    """Columns that LAPACK reflects together in a block update of a triangle of `size` columns."""
    return min(size, 8 if size <= 128 else 16 if size <= 1024 else 32)


def block_rows(width: int) -> int:
    """Rows in a block: enough to hide the cost of a call and of the width^3 work, few enough to stay in cache."""
    return max(min(64_000, 850_000 // (1 + width)), min(16_000, 16_000_000 // width), width)


# A level that meets this share of the other keys' levels is quicker written out in full, for BLAS.
STRIP_DENSE_SHARE = 0.2
# So are all the levels, if that takes no more than so many flops. It also spares loading Numba.
STRIP_DENSE_FLOPS = 3e8
# The cells that are written out at a time.
STRIP_SLAB_CELLS = 1 << 20
# The cells that work on a key's levels touches at a time.
LEVEL_SLICE_CELLS = 1 << 18

# Beyond so many columns a spectrum comes from the Gram matrix, if each eigenvalue is over the first share of the
# greatest, or its direction is under the second and so is rounding error.
SPECTRUM_GRAM_COLUMNS = 128
SPECTRUM_GRAM_RATIO, SPECTRUM_ZERO = 1e-8, 1e-24
