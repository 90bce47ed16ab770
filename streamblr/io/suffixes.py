"""What a file's name, without its folder, says about whether it holds a table."""

import re

_PACKED = r"(\.(gz|bz2|zst|lz4|xz))?"
_TEXT = rf"\.(csv|tsv|jsonl|ndjson){_PACKED}"
_ROTATION = rf"[._-]\d[\d._:T-]*{_PACKED}"

DATA = re.compile(rf"(?i)(\.(parquet|parq|pq|arrows?|feather|ipc)|{_TEXT})$")
TYPED = re.compile(r"(?i)\.(parquet|parq|pq|arrows?|feather|ipc)$")
TEXT = re.compile(rf"(?i){_TEXT}({_ROTATION})?$")
# As in a.csv.1 or a.jsonl-20240101.gz.
ROTATED = re.compile(rf"(?i){_TEXT}{_ROTATION}$")
# Other .json files are more often a prior, a schema or settings than a table.
SPARK_JSON = re.compile(r"^part-\d{5,}.*\.json(\.(gz|bz2|zst))?$")
UNFINISHED = re.compile(r"(?i)(\.(tmp|temp|part|partial|crdownload|lock|bak)|~)$")
# Never tables, even when named: a shell expands data/* to these too.
BESIDE_DATA = re.compile(
    r"(?i)(\.(blr|blr\.journal(-\w+)?|crc|md|rst|py|html?)|^(_SUCCESS|(README|LICEN[CS]E|NOTES)(\.txt)?))$"
)
