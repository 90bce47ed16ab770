"""Formula text as targets and terms: arithmetic on the left of `~`, and Wilkinson's operators on the right."""

import ast
import re
from collections.abc import Iterable
from itertools import chain
from keyword import iskeyword
from typing import NamedTuple

from streamblr.design.expressions import Factor
from streamblr.design.near_misses import QUOTED, right_spelling
from streamblr.errors import UsageError

# A factor's text and whether that is a plain column name.
FactorText = tuple[str, bool]
TermText = tuple[FactorText, ...]
# lme4's (effects | key): the key's factors, and the effects that are correlated. The empty one is the intercept.
Bar = tuple[TermText, tuple[TermText, ...]]
# Terms in the order written, each under the set of its factors, since a:b and b:a are one term.
_Terms = dict[frozenset[FactorText], TermText]

LONGEST_FORMULA = 20_000
_MOST_PRODUCTS = 200_000
_DEEPEST = 50
_MOST_CORRELATED = 20
_EXAMPLE = "A formula looks like 'log(price) ~ area + city + city:area'."
_INTERCEPT: TermText = ()

_TOKEN = re.compile(
    r"\s*(?:(?P<code>[\w.]+\(|\{)|(?P<word>`[^`]+`|[\d.]+[eE][-+]\d+|[\w.]+)|\*\*|\|\||%in%|//|[<>=!]=|\S)"
)
_BRACKET = re.compile(rf"{QUOTED}|(?P<opens>[({{])|(?P<closes>[)}}])")
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Formula(NamedTuple):
    targets: tuple[FactorText, ...]
    terms: tuple[TermText, ...]  # in the order written
    intercept: bool
    bars: tuple[Bar, ...]


class _Token(NamedTuple):
    """An operator, a bracket or a number or, with `factor`, a column or a piece of arithmetic."""

    text: str
    factor: FactorText | None = None


def _unparsable(reason: str, advice: str = "") -> UsageError:
    return UsageError(f"The formula does not parse: {reason}.{advice} {_EXAMPLE}")


def _out_of_place(text: str, at_the_end: str = "a term is missing at its end") -> UsageError:
    if text in ("|", "||"):
        return _unparsable("a bar stands in brackets, as a term of its own that is added: y ~ x + (1 | user)")
    return _unparsable(f"{text!r:.80} is out of place" if text else at_the_end)


def _as_category(source: FactorText) -> FactorText:
    """A key's factor has levels, whatever its type."""
    if (factor := Factor(*source)).fixed:
        raise UsageError(f"A bar pools its key's levels, so the key cannot be {source[0]!r:.80}.")
    return (f"C(`{factor.column}`)" if factor.column else source[0] if factor.categorical else f"C({source[0]})"), False


def _arithmetic(code: str) -> FactorText:
    """The code in its standard spelling, which names its coefficient. Backticked names stay as they are."""
    prefix = "_" * (1 + max(map(len, re.findall("_+", code)), default=0))  # so no name in the code starts with it
    names: list[str] = []

    def for_python(match: re.Match[str]) -> str:
        if not match[0].startswith("`"):
            return "**" if match[0] == "^" else match[0]
        names.append(match[0])
        return f" {prefix}{len(names) - 1} "

    try:
        standard = ast.unparse(ast.parse(re.sub(rf"{QUOTED}|\^", for_python, code).strip(), mode="eval"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise _unparsable(f"{code!r:.80} is not a valid expression", right_spelling(code)) from None
    return Factor(re.sub(rf"{prefix}(\d+)", lambda match: names[int(match[1])], standard), False).source


def _end_of_code(text: str, opening: int) -> int:
    depth = 0
    for match in _BRACKET.finditer(text, opening):
        depth += bool(match["opens"]) - bool(match["closes"])
        if depth == 0:
            return match.end()
    raise _unparsable("a bracket is not closed")


def _tokens(text: str) -> list[_Token]:
    tokens, end = [], 0
    while match := _TOKEN.match(text, end):
        end = _end_of_code(text, match.end() - 1) if match["code"] else match.end()
        written = text[match.start() : end].strip()
        if written == ".":
            raise UsageError("The formula cannot use '.'. For every other column, give `target=` and no `features=`.")
        if match["code"]:
            factor = _arithmetic(written[1:-1] if written.startswith("{") else written)
            tokens.append(_Token(written, factor))
        elif match["word"] and not _NUMBER.fullmatch(written):
            tokens.append(_Token(written, (written.strip("`"), True)))
        else:
            tokens.append(_Token(written))
    return tokens


def _as_code(token: _Token) -> str:
    if token.factor is None or token.text == "np.pi":
        return token.text
    text, is_column = token.factor
    if not is_column:
        return f"({text})"
    return token.text if re.fullmatch(r"[^\W\d]\w*", text) and not iskeyword(text) else f"`{text}`"


def _targets(tokens: list[_Token]) -> tuple[FactorText, ...]:
    """Factors with only `+` between them are several targets. Anything else is arithmetic."""
    factors = [token.factor for token in tokens if token.factor]
    operators = [token.text for token in tokens if not token.factor]
    is_list = all(token.factor for token in tokens[::2]) and operators == ["+"] * (len(factors) - 1)
    if not is_list:
        code = _arithmetic(" ".join(map(_as_code, tokens)))
        factors = factors if len(factors) == 1 and set(operators) <= {"(", ")"} else [code]
    if any(Factor(*factor).categorical for factor in factors):
        raise UsageError(f"The formula's target must be a numeric column or an expression. {_EXAMPLE}")
    return tuple(dict.fromkeys(factors))


def _distinct(terms: Iterable[TermText]) -> _Terms:
    found: _Terms = {}
    for term in terms:
        found.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
    return found


class _TermParser:
    """Recursive descent, with a method for each level of precedence from the loosest to the tightest."""

    def __init__(self, tokens: list[_Token]) -> None:
        self._ahead = [_Token(""), *reversed(tokens)]
        self._depth = self._products = 0
        self.bars: list[Bar] = []

    def terms(self) -> list[TermText]:
        terms = _distinct([_INTERCEPT])
        if self._ahead[-1].text:
            self._sum(terms)
        if extra := self._ahead[-1].text:
            raise _out_of_place(extra)
        return list(terms.values())

    def _take(self, *texts: str) -> str | None:
        return self._ahead.pop().text if self._ahead[-1].text in texts else None

    def _sum(self, terms: _Terms) -> _Terms:
        while True:
            adds = True
            while sign := self._take("+", "-"):
                adds ^= sign == "-"
            if self._take("0"):
                adds, operand = not adds, _distinct([_INTERCEPT])
            elif adds and not self._depth and self._bar_is_next():
                self._bar()
                operand = {}
            else:
                operand = self._crossing()
            for key, term in operand.items():
                if adds:
                    terms.setdefault(key, term)
                else:
                    terms.pop(key, None)
            if self._ahead[-1].text not in ("+", "-"):
                return terms

    def _bar_is_next(self) -> bool:
        depth = 0
        for text, _ in reversed(self._ahead):
            depth += (text == "(") - (text == ")")
            if depth <= 0 or (depth == 1 and text in ("|", "||")):
                return depth == 1
        return False

    def _bar(self) -> None:
        self._ahead.pop()
        self._depth += 1
        effects = sorted(self._sum(_distinct([_INTERCEPT])).values(), key=bool)
        separator = self._expect("|", "||")
        keys = self._crossing().values()
        self._expect(")")
        self._depth -= 1
        if not effects or not keys or _INTERCEPT in keys:
            raise _unparsable("a bar needs an effect on its left and a column on its right, as in (1 | user)")
        if separator == "|" and len(effects) > _MOST_CORRELATED:
            raise UsageError(f"A bar can correlate up to {_MOST_CORRELATED} effects. Use fewer, or write || for none.")
        sets = [tuple(effects)] if separator == "|" else [(effect,) for effect in effects]
        self.bars += [(tuple(map(_as_category, key)), correlated) for key in keys for correlated in sets]

    def _expect(self, *texts: str) -> str:
        if found := self._take(*texts):
            return found
        raise _out_of_place(self._ahead[-1].text, "a bracket is not closed")

    def _crossing(self) -> _Terms:
        left = self._interaction()
        while operator := self._take("*", "/", "%in%"):
            right = self._interaction()
            if operator == "*":
                left = _distinct(chain(left.values(), right.values(), self._product(left, right).values()))
            else:
                outer, inner = (left, right) if operator == "/" else (right, left)
                nested = self._product(_distinct([tuple(chain(*outer.values()))]), inner)
                left = _distinct(chain(outer.values(), nested.values()))
        return left

    def _interaction(self) -> _Terms:
        left = self._power()
        while self._take(":"):
            left = self._product(left, self._power())
        return left

    def _power(self) -> _Terms:
        terms = base = self._operand()
        if self._take("**", "^"):
            if not re.fullmatch(r"[1-9]\d{0,2}", exponent := self._ahead.pop().text):
                raise _unparsable("a power of terms must be a small positive integer")
            for _ in range(int(exponent) - 1):
                terms = self._product(terms, base)
        return terms

    def _operand(self) -> _Terms:
        text, factor = self._ahead.pop()
        if factor or text == "1":
            return _distinct([(factor,) if factor else _INTERCEPT])
        if _NUMBER.fullmatch(text):
            raise UsageError(f"The formula cannot use {text:.80} as a term. Put arithmetic inside I(), as in I(2 * x).")
        if text != "(":
            raise _out_of_place(text)
        self._depth += 1
        if self._depth > _DEEPEST:
            raise _unparsable(f"it nests more than {_DEEPEST} deep")
        terms = self._sum({})
        self._depth -= 1
        self._expect(")")
        return terms

    def _product(self, left: _Terms, right: _Terms) -> _Terms:
        if _INTERCEPT in left.values() or _INTERCEPT in right.values():
            raise UsageError("The formula cannot use 1 in an interaction. Put arithmetic inside I(), as in I(2 * x).")
        self._products += len(left) * len(right)
        if self._products > _MOST_PRODUCTS:
            raise UsageError("The formula expands to too many terms. Write out the interactions that you need.")
        return _distinct(a + b for a in left.values() for b in right.values())


def parse(text: str) -> Formula:
    if not isinstance(text, str) or len(text) > LONGEST_FORMULA:
        raise UsageError(f"The formula must be text of at most {LONGEST_FORMULA:,} characters. {_EXAMPLE}")
    tokens, tilde = _tokens(text), _Token("~")
    if tokens.count(tilde) != 1 or (middle := tokens.index(tilde)) == 0:
        raise UsageError(f"The formula needs a target, one ~ and terms. {_EXAMPLE}")
    targets, parser = _targets(tokens[:middle]), _TermParser(tokens[middle + 1 :])
    terms = parser.terms()
    return Formula(
        targets, tuple(term for term in terms if term != _INTERCEPT), _INTERCEPT in terms, tuple(parser.bars)
    )
