"""Makes the bytes of a jitdump."""

import struct


def record(order, kind, stamp, fields, *values, tail=b""):
    body = struct.pack(order + fields, *values) + tail
    return struct.pack(order + "IIQ", kind, 16 + len(body), stamp) + body


def header(order, padding=0):
    return struct.pack(order + "6I2Q", 0x4A695444, 1, 40, 62, padding, 7, 0, 0)


def load(order, index, start, size, name):
    tail = name + b"\0" + b"\xcc" * size
    return record(order, 0, 100 + index, "II4Q", 7, 7, 0, start, size, index, tail=tail)
