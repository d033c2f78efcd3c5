"""Records as Arrow columns: conversion, key order, hashing, sorting, merging and grouping."""
