"""Join two tables of any size: each order with its customer's name and city.

python examples/reduce_side_join.py examples/data/customers.csv examples/data/orders.jsonl joined
"""

import sys

import rayreduce as rr


def by_id(_, customer):
    yield int(customer["id"]), customer  # CSV fields are text, and the orders' ids are numbers


def by_customer(_, order):
    yield order["customer"], order


@rr.cogroup
def reducer(_, customers, orders):
    # The last input streams, so the large one goes there. An order with no customer is kept.
    for order in orders:
        for customer in customers or [{"name": None, "city": None}]:
            yield None, order | {"name": customer["name"], "city": customer["city"]}


job = rr.Job(reducer=reducer, output_format=rr.ParquetOutput())

if __name__ == "__main__":
    customers, orders, output = sys.argv[1:]
    inputs = [
        rr.Input(customers, format=rr.CsvInput(), mapper=by_id),
        rr.Input(orders, format=rr.JsonLinesInput(), mapper=by_customer),
    ]
    print(job.run(inputs, output).to_arrow())
