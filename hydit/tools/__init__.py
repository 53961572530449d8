"""Checking, measuring and building ahead."""
