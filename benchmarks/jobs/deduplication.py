"""MinHash with datatrove's default sizes. Both engines lower the case and split at white space."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import CORES
from examples import near_duplicates as example


def ours(source: Path, output: Path) -> None:
    example.job.run(source, output, runner="ray")


def datatrove(source: Path, output: Path) -> None:
    """Its default of spaCy's words, its other cleaning and its gzip would each slow it."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.text import TextNormConfig
    from datatrove.utils.word_tokenizers import WordTokenizer

    class AtWhiteSpace(WordTokenizer):
        word_tokenize = staticmethod(str.split)
        sent_tokenize = span_tokenize = None

    lower_case = TextNormConfig(
        norm_whitespace=False,
        remove_punctuation=False,
        norm_unicode_diacritics=False,
        norm_numbers=False,
    )
    config = dedup.MinhashConfig(
        example.GRAM, example.BUCKETS, example.HASHES, norm_config=lower_case
    )
    with TemporaryDirectory(dir=output.parent) as folder:
        signatures, matches, removals = (f"{folder}/{number}" for number in range(3))
        read, write = JsonlReader(str(source)), JsonlWriter(str(output), compression=None)
        buffered = {"config": config, "lines_to_buffer": 1000}  # by default, 5
        stages = [
            (CORES, [read, dedup.MinhashDedupSignature(signatures, config, AtWhiteSpace())]),
            (config.num_buckets, [dedup.MinhashDedupBuckets(signatures, matches, **buffered)]),
            (1, [dedup.MinhashDedupCluster(matches, removals, **buffered)]),
            (CORES, [read, dedup.MinhashDedupFilter(removals), write]),
        ]
        for number, (tasks, steps) in enumerate(stages):
            LocalPipelineExecutor(
                steps,
                tasks,
                workers=min(tasks, CORES),
                logging_dir=f"{folder}/logs-{number}",
                start_method="fork",  # so that its workers need not import it again
            ).run()
