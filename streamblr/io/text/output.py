"""Making text safe to open in a spreadsheet."""

import pyarrow as pa

from streamblr.design import buffers

_FORMULA = r"^[=+\-@\t\r]"
_NUMBER = r"^[-+]((\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?)?$"


def spreadsheet_safe(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Put an apostrophe before each name and text cell that would run as a formula."""
    names = _defused(buffers.strings(batch.schema.names)).to_pylist()
    return pa.RecordBatch.from_arrays([_defused(column) for column in batch.columns], names)


def _defused(column: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    if pa.types.is_dictionary(column.type):
        return _defused(column.dictionary).take(column.indices)
    if column.type in (pa.string_view(), pa.binary_view()):
        column = column.cast(pa.large_string())
    if column.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return column
    risky = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    if not risky.true_count:
        return column
    return pc.if_else(risky, pc.binary_replace_slice(column, 0, 0, "'"), column)
