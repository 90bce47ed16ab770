"""What a file's name says about whether it holds a table."""

import re

_PACKED = r"(\.(gz|bz2|zst|lz4|xz))?"
_TEXT = rf"\.(csv|tsv|jsonl|ndjson){_PACKED}"

DATA = re.compile(rf"(?i)(\.(parquet|parq|pq|arrows?|feather|ipc)|{_TEXT})$")
TEXT = re.compile(rf"(?i){_TEXT}([._-]\d[\d._:T-]*{_PACKED})?$")
# Tables whose writers also leave empty files: logs that were rotated, as in a.csv.1 or a.jsonl-20240101.gz, and
# Spark's JSON. Other .json files are more often a prior, a schema or settings than a table.
DATA_UNLESS_EMPTY = re.compile(
    rf"(?i)({_TEXT}[._-]\d[\d._:T-]*{_PACKED}|[/\\]part-\d{{5,}}[^/\\]*\.json(\.(gz|bz2|zst))?)$"
)
UNFINISHED = re.compile(r"(?i)(\.(tmp|temp|part|partial|crdownload|lock|bak)|~)$")
# Never tables, even when named: a shell expands data/* to these too.
BESIDE_DATA = re.compile(
    r"(?i)(\.(blr|blr\.journal(-\w+)?|crc|md|rst|py|html?)|[/\\](_SUCCESS|(README|LICEN[CS]E|NOTES)(\.txt)?))$"
)
