"""Jobs that compose: two inputs, wide values and many stages, each against PySpark's RDDs."""

from benchmarks.harness import Goal, Row, datasets, lines_in_any_order, numbers_by_key
from benchmarks.jobs import job

ROWS = [
    Row(
        name,
        title,
        data,
        {"rayreduce": job(f"ours.{name}"), "spark:rdd": job(f"spark_rdd.{name}")},
        [Goal(2, "spark:rdd")],
        answer,
    )
    for name, title, data, answer in [
        ("join", "Reduce-side join", datasets.shop, lines_in_any_order),
        ("index", "Inverted index", datasets.documents, lines_in_any_order),
        ("pagerank", "Ten rounds of PageRank", datasets.links, numbers_by_key),
    ]
]
