import pickle

import pytest

import rayreduce as rr

RELEASED = {
    "csv_input": ["CsvInput"],
    "csv_layout": ["LayoutOptions"],
    "csv_output": ["CsvOutput"],
    "csv_parser": ["Cells"],
    "csv_rows": ["Dialect"],
    "json_lines": ["JsonLinesInput", "JsonLinesOutput"],
    "parquet": ["ParquetInput", "ParquetOutput"],
    "sequence_file": ["SequenceFileInput"],
    "sequence_output": ["SequenceFileOutput"],
    "sql": ["SqlInput"],
    "text": ["KeyValueInput", "NLineInput", "TextInput", "TextOutput"],
}


@pytest.mark.parametrize("module", RELEASED)
def test_a_pickle_that_names_a_released_module_opens(module):
    for name in RELEASED[module]:
        found = pickle.loads(f"crayreduce.formats.{module}\n{name}\n.".encode())
        assert found.__name__ == name
        assert found is getattr(rr, name, found)
