"""Formula text as targets and terms. formulaic only parses it here, and evaluates nothing."""

import math
import re
from typing import Any

from streamblr.design.expressions import Factor
from streamblr.errors import UsageError

# A factor's text and whether that is a plain column name.
FactorText = tuple[str, bool]
TermText = tuple[FactorText, ...]

LONGEST_FORMULA = 20_000
_MOST_EXPANDED = 200_000


def _refuse_explosion(text: str) -> None:
    """The parser expands products and powers in full, which takes for ever long before any limit is met."""
    bare = re.sub(r"`[^`]*`|\{[^{}]*\}", "x", text)
    for _ in range(100):  # calls hold arithmetic, not formula operators
        bare, count = re.subn(r"(\w[\w.]*)\(((?:[^()]|\([^()]*\))*)\)", "x", bare)
        if not count:
            break
    for summand in re.split(r"[+~](?![^()]*\))", bare):
        size = math.prod(part.count("+") + 2.0 for part in re.split(r"(?<!\*)\*(?!\*)", summand)[:100])
        power = math.prod(min(int(digits[:3]), 100) for digits in re.findall(r"(?:\*\*|\^)\s*(\d+)", summand)[:3])
        if power * math.log(size) > math.log(_MOST_EXPANDED):
            raise UsageError("The formula expands to too many terms. Write out the interactions that you need.")


def _terms(side: Any) -> list[TermText]:
    terms: list[TermText] = []
    for term in side:
        factors = [(factor.expr, factor.eval_method.value) for factor in term.factors]
        if factors == [("1", "literal")]:
            terms.append(())
        elif any(method == "literal" for _, method in factors):
            raise UsageError(f"The formula cannot use the term {term}. Put arithmetic inside I(), as in I(2 * x).")
        else:
            terms.append(tuple(Factor(text, method == "lookup").source for text, method in factors))
    return terms


def parse(text: str) -> tuple[tuple[FactorText, ...], tuple[TermText, ...], bool]:
    """The targets, the terms in the order written, and whether there is an intercept."""
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    example = "A formula looks like 'log(price) ~ area + city + city:area'."
    if not isinstance(text, str) or len(text) > LONGEST_FORMULA:
        raise UsageError(f"The formula must be text of at most {LONGEST_FORMULA:,} characters. {example}")
    if re.search(r"[~+(]\s*\.\s*(?:$|[-+)*:])", text):
        raise UsageError("The formula cannot use '.'. For every other column, give `target=` and no `features=`.")
    _refuse_explosion(text)
    try:
        formula = Formula(text, _ordering="none")
    except (FormulaicError, SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise UsageError(f"The formula does not parse: {str(error).splitlines()[0].rstrip('.')}. {example}") from None
    sides = [getattr(formula, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, SimpleFormula) for side in sides):
        raise UsageError(f"The formula needs a target, one ~ and terms. {example}")
    targets, terms = map(_terms, sides)
    if not targets or any(len(target) != 1 or Factor(*target[0]).categorical for target in targets):
        raise UsageError(f"The formula's target must be a numeric column or an expression. {example}")
    return tuple(target[0] for target in targets), tuple(term for term in terms if term), () in terms
