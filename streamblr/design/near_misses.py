"""The right spelling for what people bring to an expression from SQL, R or pandas."""

import re
from keyword import kwlist

QUOTED = r"""`[^`]*`|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# A quote that is not closed takes the rest with it, so that a search does not start again at each later one.
QUOTED_OR_OPEN = rf"""{QUOTED}|(?P<open>['"])(?s:.*)"""
UNQUOTED_DATE = r"\b\d{4}-\d\d?-\d\d?\b"
_KEYWORDS = "|".join(sorted(set(kwlist) - {"and", "or", "not", "in", "is", "True", "False", "None"}))
_SPELLINGS = [
    (r"[\u2018\u2019\u201c\u201d]", "Use straight quotes"),
    (r"""['"`]""", "A quote is not closed"),
    (UNQUOTED_DATE, 'Put a date in quotes, as in day >= "2024-03-01"'),
    (r"(?i)\bis\s+(not\s+)?(null|nan?)\b|[=!]=\s*None\b|\bis\.?(na|null|nan)\(", "Write x is None, or x is not None"),
    (r"(?i)\bbetween\b", "Write a range as 1 <= x <= 9"),
    (r"&|\b(AND|And)\b", "Write and, in lower case"),
    (r"\||\b(OR|Or)\b", "Write or, in lower case"),
    (r"<>|!==|\^=|~=", "Write != for 'is not equal to'"),
    (r"=>|=<", "Write >= or <="),
    (r"(?<![<>=!])=(?!=)|===", "Write == to compare"),
    (r"%in%|\b(IN|In)\b|\.is_?in\(", 'Write x in ("a", "b"), or x not in ("a", "b")'),
    (r"!(?!=)|~|\b(NOT|Not)\b", "Write not, in lower case"),
    (r"(?<![\w.])0\d", 'Write a number without its leading zero, or put it in quotes, as in "01"'),
    (rf"\b({_KEYWORDS})\b|\b(?!np\.)[^\W\d]\w*\.[^\W\d]", "Put such a column's name in backticks"),
    (
        r"\b(?!(and|or|not|in|is)\b)\w+\s+(?!(and|or|not|in|is)\b)\w",
        "Put text in quotes, and a column's name that has a space in backticks",
    ),
]


def outside_quotes(text: str) -> str:
    return re.sub(QUOTED_OR_OPEN, lambda found: found["open"] or "()", text)


def right_spelling(text: str) -> str:
    """A sentence to add to the refusal of `text`, or nothing."""
    code = outside_quotes(text)
    return next((f" {advice}." for pattern, advice in _SPELLINGS if re.search(pattern, code)), "")


def if_meant_as_value(word: str) -> str:
    """For a word that stands where a value might, and is no column."""
    if word.lower() in ("true", "false"):
        return f"For the truth value, write {word.capitalize()}."
    if word.lower() in ("null", "na", "nan"):
        return "To test for a missing value, write x is None, or x is not None."
    return f'If you mean the text, put it in quotes: "{word}".' if word.isprintable() else ""
