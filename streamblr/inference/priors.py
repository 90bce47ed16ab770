"""The prior as the user states it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streamblr.errors import DataError, UsageError
from streamblr.inference.layout import INTERCEPT, Layout
from streamblr.linalg import triangles
from streamblr.linalg.arrays import LARGEST, Array, floats

# A number, a vector, a matrix, or numbers by coefficient or column name with EVERY_OTHER as the default.
Stated = ArrayLike | Mapping[str, float] | None
EVERY_OTHER = "*"
_FLAT = {"prior_mean": 0.0, "prior_precision": 0.0, "prior_cov": np.inf, "ridge": 0.0}


def _plain(name: str, value: Stated) -> Any:
    """`value` as floats, lists and dicts, which compare and serialise simply."""
    if isinstance(value, Mapping) and name in _FLAT:
        named = {str(key): _plain(name, item) for key, item in value.items()}
        if not all(isinstance(item, float) for item in named.values()):
            raise UsageError(f"`{name}=` takes one number for each name.")
        return named
    try:
        array = floats(value, name)
    except DataError as error:
        raise UsageError(str(error)) from None
    matrix = name in ("prior_precision", "prior_cov") and array.ndim == 2
    if array.ndim > 1 and not matrix and (name, array.ndim) != ("prior_mean", 2):
        raise UsageError(f"`{name}=` cannot have the shape {array.shape}.")
    if matrix or name == "prior_mean":
        valid, need = np.abs(array) <= LARGEST, "finite"
    elif name == "prior_cov":
        valid, need = array > 0, "positive"
    elif name == "noise_precision":
        valid, need = (array > 0) & (array <= LARGEST), "positive and finite"
    else:
        valid, need = (array >= 0) & (array <= LARGEST), "zero or positive, and finite"
    if not valid.all():
        raise UsageError(f"`{name}=` must be {need}, but holds {array[~valid][0]:g}.")
    return array.tolist()


@dataclass(frozen=True)
class Prior:
    """The prior arguments. With none of `prior_precision`, `prior_cov` and `ridge` it is automatic."""

    prior_mean: Any = None
    prior_precision: Any = None
    prior_cov: Any = None
    ridge: Any = None
    noise_precision: Any = None
    ard: bool = False

    def __post_init__(self) -> None:
        for name in (*_FLAT, "noise_precision"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _plain(name, getattr(self, name)))
        given = [name for name in self.arguments() if name not in ("prior_mean", "noise_precision")]
        if len(given) > 1:
            raise UsageError(f"`{given[0]}=` and `{given[1]}=` each set the prior's width. Give only one.")
        if isinstance(self.ridge, dict) and self.ridge.get(INTERCEPT):
            raise UsageError(
                "`ridge=` leaves the intercept flat. For a prior on it, use `prior_precision=` or `prior_cov=`."
            )
        if self.prior_mean is not None and self.automatic:
            raise UsageError("`prior_mean=` needs a width: add `prior_precision=`, `prior_cov=` or `ridge=`.")

    def __str__(self) -> str:
        stated = [
            f"{name} {value:g}" if isinstance(value, float) else f"{name} by coefficient"
            for name, value in self.arguments().items()
            if name != "ard"
        ]
        if self.automatic:
            stated.insert(0, "automatic, one strength for each column" if self.ard else "automatic")
        return ", ".join(stated)

    def arguments(self) -> dict[str, Any]:
        """The arguments that were given."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None and value is not False}

    @property
    def absolute(self) -> bool:
        """Whether the width is in the coefficients' own units rather than relative to the noise."""
        return self.prior_precision is not None or self.prior_cov is not None

    @property
    def automatic(self) -> bool:
        return not self.absolute and self.ridge is None

    @property
    def tuned(self) -> bool:
        """Whether the evidence chooses anything."""
        return self.automatic or (self.absolute and self.noise_precision is None)

    @property
    def by_name(self) -> bool:
        return any(isinstance(value, dict) for value in self.arguments().values())

    @property
    def has_vectors(self) -> bool:
        return any(isinstance(value, list) for value in self.arguments().values())

    @property
    def _width(self) -> str:
        return next(name for name in ("prior_precision", "prior_cov", "ridge") if name in self.arguments())

    def states_width_of(self, term: str) -> bool:
        """Whether the width is given by name, and under this one."""
        return not self.automatic and isinstance(widths := getattr(self, self._width), dict) and term in widths

    def names(self) -> list[str]:
        """Those that any argument gives a number for."""
        stated = (value for value in self.arguments().values() if isinstance(value, dict))
        return list(dict.fromkeys(name for value in stated for name in value))

    def names_level_of(self, column: str) -> bool:
        return any(name.startswith(f"{column}=") for name in self.names())

    def unmatched(self, layout: Layout) -> list[str]:
        """The names in this prior that are no coefficient or term of the layout."""
        if not self.by_name:
            return []
        known = {EVERY_OTHER, *layout.names[layout.shown], *layout.terms[layout.shown], *layout.categorical}
        known = set(map(layout.identity, known))
        return [name for name in self.names() if layout.identity(name) not in known]

    def require_fitting(self, layout: Layout) -> None:
        """Every name must be known, or be that of a level, which may yet come."""
        levels = tuple(layout.identity(f"{term.split(':')[0]}=") for term in layout.categorical)
        if unknown := [name for name in self.unmatched(layout) if not layout.identity(name).startswith(levels)]:
            if (column := unknown[0].partition("=")[0]) in layout.terms[1:]:
                raise UsageError(
                    f"The prior names the level {unknown[0]!r}, but {column!r} holds numbers or nothing at all. "
                    f"To give it levels, name it in `categorical=`."
                )
            terms = ", ".join(map(repr, dict.fromkeys([*layout.terms[layout.shown], *layout.categorical])))
            raise UsageError(f"The prior names {unknown[0]!r}, which is none of the terms {terms}.")

    def _by_name(self, argument: str, layout: Layout, names: Sequence[str], terms: Sequence[str]) -> Array:
        """The argument for each of some coefficients: by its own name, else by its term's, else the default."""
        value = getattr(self, argument)
        other = value.get(EVERY_OTHER) if isinstance(value, dict) else value
        defaults = np.full(len(names), _FLAT[argument] if other is None else other)
        if fixed := layout.fixed_terms:
            defaults[[term in fixed for term in terms]] = _FLAT[argument]
        if not isinstance(value, dict):
            return defaults
        # A name that is one coefficient's to the letter is not also another's, however alike they are.
        taken = set(layout.names)
        loose = {layout.identity(name): number for name, number in value.items() if name not in taken}

        def find(name: str, default: float) -> float:
            return float(value[name] if name in value else loose.get(layout.identity(name), default))

        each = zip(names, terms, defaults, strict=True)
        return np.array([find(name, find(term, default)) for name, term, default in each])

    def _roots(self, widths: Array) -> Array:
        return np.asarray(1.0 / np.sqrt(widths) if self.prior_cov is not None else np.sqrt(widths))

    def of_new(self, name: str, term: str, layout: Layout) -> tuple[float, float]:
        """The mean and root precision for a coefficient that the layout lacks."""
        if self.automatic:
            return 0.0, 0.0 if term in layout.fixed_terms else 1.0
        mean, width = (self._by_name(argument, layout, [name], [term]) for argument in ("prior_mean", self._width))
        return float(mean[0]), float(self._roots(width)[0])

    def _each(self, argument: str, layout: Layout) -> Array:
        """The argument for every coefficient, with a place for the intercept whether or not there is one."""
        value, size = getattr(self, argument), 1 + layout.features
        if not isinstance(value, list):
            return self._by_name(argument, layout, layout.names, layout.terms)
        if layout.categorical:
            raise UsageError(f"`{argument}=` cannot be a vector while levels can be added. Give it by column name.")
        array = np.array(value)
        axes = 1 if argument == "prior_mean" else array.ndim
        lengths = {size - 1 + layout.intercept, *([size - 1] if self.ridge is not None else [])}
        if len(array) not in lengths or array.shape[1:] not in (
            (),
            (len(array) if axes == 2 else layout.targets,),
        ):
            first = ", the intercept first" if layout.intercept else ""
            raise UsageError(f"`{argument}=` has shape {array.shape} for {max(lengths)} coefficients{first}.")
        if argument == "ridge" and len(array) == size and array[0] != 0:
            raise UsageError(f"`ridge=` leaves the intercept flat. Give {size - 1} values, one for each feature.")
        padding = [(size - len(array), 0)] * axes + [(0, 0)] * (array.ndim - axes)
        return np.pad(array, padding, constant_values=_FLAT[argument] if axes == 1 else 0.0)

    def _matrix_root(self, matrix: Array) -> Array:
        """Upper L with L'L the precision. A covariance is factored from its far corner, so is never inverted."""
        used = np.asarray(matrix.any(axis=0) | matrix.any(axis=1))
        if self.prior_cov is not None:
            used[-len(self.prior_cov) :] = True
        inner = matrix[np.ix_(used, used)]
        root = np.zeros(matrix.shape)
        scale = np.sqrt(np.abs(inner.diagonal()))
        try:
            if (np.abs(inner - inner.T) > 1e-8 * np.outer(scale, scale)).any():
                raise UsageError(f"`{self._width}=` is not symmetric, so it is not positive definite.")
            if self.prior_cov is None:
                root[np.ix_(used, used)] = np.linalg.cholesky(inner).T
            else:
                lower: Any = np.linalg.cholesky(inner[::-1, ::-1])
                root[np.ix_(used, used)] = triangles.invert(lower[None, ::-1, ::-1])[0]
        except np.linalg.LinAlgError:
            raise UsageError(f"`{self._width}=` is not positive definite. Check its entries.") from None
        return root

    def arrays(self, layout: Layout) -> tuple[Array, Array, Array]:
        """For these columns: the means, the root of the precision and the noise SDs, as `Penalty` holds them."""
        if self.automatic:
            root = np.append(1.0, ~np.isin(layout.families, layout.fixed))
        else:
            widths = self._each(self._width, layout)
            root = self._matrix_root(widths) if widths.ndim == 2 else self._roots(widths)
        if not (self.absolute and layout.intercept):
            root[0] = 0.0
        for name in self.prior_mean if isinstance(self.prior_mean, dict) and root.ndim == 1 else ():
            own = [i for i, pair in enumerate(zip(layout.names, layout.terms, strict=True)) if name in pair]
            if own and self.prior_mean[name] and not root[own].any():
                raise UsageError(f"`prior_mean=` names {name!r}, whose prior is flat. Give it a width too.")
        means = self._each("prior_mean", layout).reshape(len(root), -1).T * np.ones((layout.targets, 1))
        noise = np.array(np.nan if self.noise_precision is None else self.noise_precision)
        if noise.shape not in ((), (layout.targets,)):
            raise UsageError(f"`noise_precision=` has {len(noise)} values for {layout.targets} targets.")
        return means, root, np.ones(layout.targets) / np.sqrt(noise)
