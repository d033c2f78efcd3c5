"""DuckDB, which runs on one machine and runs no Python."""

from pathlib import Path

import duckdb


def text(*columns: str) -> str:
    """A reader of tab-separated text that has nothing to guess or unquote."""
    return f"""read_csv($source, columns = {dict.fromkeys(columns, "varchar")}, delim = '\t',
        header = false, auto_detect = false, quote = '', escape = '')"""


def copy(query: str, source: Path, output: Path, ordered: bool = False) -> None:
    settings = {
        "autoinstall_known_extensions": False,
        "preserve_insertion_order": ordered,
        "temp_directory": f"{output}.spills",  # not the working folder
    }
    with duckdb.connect(config=settings) as database:
        database.execute(
            f"copy ({query}) to $output (format csv, header false, delimiter '\t', quote '')",
            {"source": f"{source}/*", "output": str(output)},
        )


def wordcount(source: Path, output: Path) -> None:
    words = f"select unnest(string_split(line, ' ')) as word from {text('line')}"
    copy(f"select word, count(*) from ({words}) group by word", source, output)


def mean(source: Path, output: Path) -> None:
    copy("select sensor, avg(reading) from read_parquet($source) group by sensor", source, output)


def sort(source: Path, output: Path) -> None:
    copy(f"from {text('key', 'payload')} order by key", source, output, ordered=True)
