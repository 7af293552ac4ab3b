"""A service whose cache never forgets. It prints its port."""

from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np

cache = {}


def decode(name):
    return np.full((1024, 1024), len(name), np.uint32)


def sharpen(image):
    return np.gradient(image.astype(np.float64))[0].sum()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in cache:  # the path has a query string, so it is always new
            cache[self.path] = decode(self.path)
        self.send_response(200, str(sharpen(cache[self.path])))
        self.end_headers()


server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
