"""A WSGI application with one slow handler."""

import json
import zlib

CATALOGUE = [f"article-{number:06}" for number in range(20_000)]
ORDER = {"items": [{"name": name, "price": 9.5} for name in CATALOGUE[:4000]]}


def find_stock(wanted):
    found = 0
    for name in wanted:
        found += name in CATALOGUE  # the slow line
    return found


def add_up():
    total = 0
    for _ in range(60):
        for item in ORDER["items"]:
            total += item["price"]
    return total


def pack(body):
    return zlib.compress(body, 9)


def checkout():
    answer = {"stock": find_stock(CATALOGUE[-250:]), "total": add_up(), "order": ORDER}
    return pack(json.dumps(answer).encode())


def application(environment, start_response):
    start_response("200 OK", [])
    return [checkout()]
