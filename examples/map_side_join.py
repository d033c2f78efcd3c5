r"""Join with no shuffle, when one table fits in memory: every map gets a copy of it.

rayreduce run examples/map_side_join.py examples/data/orders.jsonl enriched \
    --param customers=examples/data/customers.csv
"""

import csv

import rayreduce as rr


class AddCustomer:
    def setup(self):
        with open(rr.context().files["customers"], encoding="utf-8-sig", newline="") as file:
            self.customers = {int(row["id"]): row for row in csv.DictReader(file)}

    def __call__(self, _, order):
        customer = self.customers.get(order["customer"], {})
        yield None, order | {"name": customer.get("name"), "city": customer.get("city")}


def job(customers: str):
    return rr.Job(
        input_format=rr.JsonLinesInput(),
        mapper=AddCustomer(),
        files={"customers": customers},
        reducers=0,
        output_format=rr.ParquetOutput(),
    )
