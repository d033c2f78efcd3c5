"""Integers in seven bits a byte, lowest first, as Avro, Snappy and Protocol Buffers store them."""

from typing import BinaryIO


def read_varint(file: BinaryIO) -> int:
    """Raises ValueError on damage."""
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise ValueError("it ends early")
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("a number is too long")


def read_zigzag(file: BinaryIO) -> int:
    number = read_varint(file)
    return (number >> 1) ^ -(number & 1)
