"""Find each product's largest orders. The combiner lets only a map's own top N into the shuffle.

rayreduce run examples/top_n.py examples/data/orders.jsonl top --param n=3
"""

import heapq

import rayreduce as rr


def mapper(_, order):
    yield order["product"], (order["cents"], order["order"])


def job(n: int = 3):
    def largest(product, orders):
        for order in heapq.nlargest(n, orders):
            yield product, order

    return rr.Job(
        input_format=rr.JsonLinesInput(),
        mapper=mapper,
        combiner=largest,
        reducer=largest,
        output_format=rr.CsvOutput(columns=["product", "cents", "order"]),
    )
