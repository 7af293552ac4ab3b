"""Keeps the kernel busy in one of its hashes. Usage: kernel_hash.py NAME SECONDS"""

import socket
import sys
import time

with socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET) as algorithm:
    algorithm.bind(("hash", sys.argv[1]))
    hasher, until = algorithm.accept()[0], time.process_time() + float(sys.argv[2])
    while time.process_time() < until:
        hasher.sendall(bytes(1 << 16))
