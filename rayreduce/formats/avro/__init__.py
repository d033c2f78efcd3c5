"""Avro container files, through fastavro."""
