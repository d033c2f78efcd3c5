"""Writes the made-up samples in this folder: everything but `books/`."""

import gzip
import json
import random
from datetime import datetime, timedelta
from pathlib import Path

HERE = Path(__file__).parent
MIDNIGHT = datetime(2026, 3, 2)
PAGES = ["index", "tea", "coffee", "cocoa", "brewing", "prices", "contact"]
PRODUCTS = ["assam", "cocoa", "espresso", "kettle", "sencha"]
SHOPS = ["Corner Café", "Harbour Books", "Mill Bakery", '"Leaf, Bean & Co."', "Station Kiosk"]
CITIES = ["Leeds", "Malmö", "Porto"]

rng = random.Random(1)


def write(name, lines):
    (HERE / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def moment(day=0):
    return MIDNIGHT + timedelta(days=day, seconds=rng.randrange(6 * 3600))


def log_line(time):
    page = f"/{rng.choice(PAGES)}.html{rng.choice(['', '', '?ref=mail'])}"
    status = rng.choices([200, 304, 404], [8, 1, 1])[0]
    client, stamp = f"192.0.2.{rng.randrange(1, 40)}", f"{time:%d/%b/%Y:%H:%M:%S} +0000"
    return f'{client} - - [{stamp}] "GET {page} HTTP/1.1" {status} {rng.randrange(9000)}\n'.encode()


def log(day):
    lines = [log_line(time) for time in sorted(moment(day) for _ in range(150))]
    lines[40] = lines[40][:55] + b"\n"  # cut short
    lines[90] = b"\xff\xfe\x00\x00 not even text\n"
    return gzip.compress(b"".join(lines), mtime=0)


def web_page(name):
    links = (f'<li><a href="{page}.html">{page}</a></li>' for page in rng.sample(PAGES, 3))
    return ["<!doctype html>", f"<title>{name}</title>", "<ul>", *links, "</ul>"]


def order(number):
    return {
        "order": 1000 + number,
        "customer": rng.randrange(2, 17),  # 1 has no orders, and 16 is unknown
        "product": rng.choice(PRODUCTS),
        "cents": rng.randrange(200, 9000),
    }


def click():
    return f"user{rng.randrange(8)},{moment().isoformat()},/{rng.choice(PAGES)}.html"


def articles():
    """Twenty stories, and ten reprints: in capitals, with a credit, or without the first word."""
    words = [*PAGES, *PRODUCTS, *CITIES, "and", "for", "from", "in", "new", "of", "the", "with"]
    stories = [" ".join(rng.choices(words, k=50)) for _ in range(20)]
    edits = [str.upper, lambda text: f"{text} (reprinted)", lambda text: text.partition(" ")[2]]
    texts = stories + [rng.choice(edits)(rng.choice(stories)) for _ in range(10)]
    rng.shuffle(texts)
    return ({"id": n, "text": text} for n, text in enumerate(texts))


if __name__ == "__main__":
    for day in range(2):
        (HERE / f"logs/access-{day + 1}.log.gz").write_bytes(log(day))
    for name in PAGES:
        write(f"site/{name}.html", web_page(name))
    links = (f"page{rng.randrange(36)} page{int(40 * rng.random() ** 2)}" for _ in range(200))
    write("links.txt", links)
    customers = (f"{i + 1},{SHOPS[i % 5]},{CITIES[i % 3]}" for i in range(15))
    write("customers.csv", ["id,name,city", *customers])
    write("orders.jsonl", (json.dumps(order(number)) for number in range(60)))
    write("clicks.csv", ["user,time,page", *(click() for _ in range(100))])
    points = (rng.choice([(0, 0), (4, 1), (1, 4)]) for _ in range(300))
    write(
        "points.csv", ["x,y", *(f"{rng.gauss(x, 1):.2f},{rng.gauss(y, 1):.2f}" for x, y in points)]
    )
    write("articles.jsonl", map(json.dumps, articles()))
