"""Inputs that are in memory: Arrow tables and streams, Ray Datasets, and pairs."""
