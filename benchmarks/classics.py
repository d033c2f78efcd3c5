"""Jobs that compose: two inputs, wide values and many stages, each against PySpark's RDDs."""

from benchmarks.harness import Goal, Row, datasets, lines_in_any_order, numbers_by_key
from benchmarks.jobs import job

ROWS = [
    Row(
        name,
        title,
        data,
        {"rayreduce": job(f"ours.{name}"), "spark:rdd": job(f"spark_rdd.{name}")},
        [Goal(times, "spark:rdd")],
        answer,
    )
    for name, title, data, answer, times in [
        ("join", "Reduce-side join", datasets.shop, lines_in_any_order, 2),
        ("index", "Inverted index", datasets.documents, lines_in_any_order, 2),
        ("pagerank", "Ten rounds of PageRank", datasets.links, numbers_by_key, 3),
    ]
]
